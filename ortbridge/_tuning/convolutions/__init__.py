"""Passes for convolutional networks."""

from .blocking import block_convolutions, fuse_into_convolutions
from .reordering import fold_batch_norms, pool_before_relu

__all__ = ["block_convolutions", "fold_batch_norms", "fuse_into_convolutions", "pool_before_relu"]
