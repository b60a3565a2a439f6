"""Pictures of graphs and of training runs."""

from ._graphs import plot_onnx
from ._losses import plot_losses

__all__ = ["plot_losses", "plot_onnx"]
