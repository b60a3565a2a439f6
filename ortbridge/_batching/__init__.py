"""The batching transform: a graph for one example becomes a graph for many.

A value that differs between the examples becomes a *stack*, with a new first axis. The others are *shared*.
"""

from . import indexing, products, recurrent, shapes  # noqa: F401 (they register their rules)
from .batch import Batch
from .transform import Batched, batch_nodes, vmap

__all__ = ["Batch", "Batched", "batch_nodes", "vmap"]
