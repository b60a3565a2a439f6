"""Passes for GPUs, where a launch costs more than a small node and the CPU's favourite forms have no fast kernel."""

from .recurrent import keep_recurrent_kernels
from .weight_gradients import weight_gradients_as_products

__all__ = ["keep_recurrent_kernels", "weight_gradients_as_products"]
