"""What OpenVINO's provider cannot load or gets wrong."""

from __future__ import annotations

from .restatements import Restatement, explicit_pads, layer_norm, single_iteration

RESTATEMENTS: dict[str, Restatement] = {
    "ConvTranspose": explicit_pads,
    "LayerNormalization": lambda node: layer_norm(node) if len(node.outputs) > 1 else None,
    "Scan": single_iteration,
}
