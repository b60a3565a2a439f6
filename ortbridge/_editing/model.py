"""The model that users hold."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto

from .._ir.dims import describe
from .._ir.types import dtype_name, type_from_proto
from .._model.aliases import aliases
from .._model.protos import printable
from .._model.reading import LoadedModel, ModelLike
from .._model.source import Source
from .._model.weights import trainable_weights
from ..errors import ModelError
from . import lora
from .cutting import cut
from .dequantising import with_float_weights
from .dynamic_batch import with_dynamic_batch
from .heads import with_head
from .joining import then
from .precision import astype, float_type
from .values import with_weights

_FORMAT_VERSION = 1


class Model(LoadedModel):
    """An ONNX model that never changes. It is accepted wherever a model is.

    Each edit returns a new `Model`, which shares the large tensors with this one, keeps the opset where it
    can, and leaves as it was whatever the edit does not touch. An edit that cannot be made raises a
    `ModelError` that names the node and the reason.

    Args:
        model: a `ModelProto`, its bytes, its path, or a `Model`. It is read at once, side files included.
    """

    def __init__(self, model: ModelLike) -> None:
        self._source = Source.load(model)

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """Copies of the parameters by name, as `trainable_weights` gives them."""
        return trainable_weights(self)

    @property
    def aliases(self) -> dict[str, str]:
        """Layer path → ONNX name, for the weights that the exporter left unnamed. Either name works everywhere."""
        return aliases(self._source)

    def with_dynamic_batch(self) -> Model:
        """The model for any number of rows, each computed as this one computes it alone."""
        return Model(with_dynamic_batch(self._source))

    def with_head(self, size: int, *, output: str | None = None, random_state: Any = None) -> Model:
        """The model with a fresh last layer of `size` outputs, drawn as torch draws a new one.

        That layer is a Gemm, a MatMul with or without an Add, or a Conv. What follows it stays, such as a
        Softmax, a Sigmoid or pooling. `output` chooses among several last layers.
        """
        return Model(with_head(self._source, size, output, random_state))

    def with_weights(self, values: Mapping[str, Any]) -> Model:
        """The model with new arrays or tensors for these weights, in other shapes too; declared shapes follow."""
        return Model(with_weights(self._source, values))

    def cut(self, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None) -> Model:
        """The part that computes the tensors `outputs`, by default the model's, from the tensors `inputs`.

        Those of the model's own inputs that the part still needs follow `inputs`.
        """
        return Model(cut(self._source, inputs, outputs))

    def then(self, other: ModelLike, connect: Mapping[str, str] | None = None) -> Model:
        """This model feeding `other`: its outputs in order, or as `connect` maps its tensors to the other's inputs.

        Inputs that are not fed follow this model's, and outputs that feed nothing follow the other's. The older
        of the two opsets is raised. Where the other's names are taken, they get a number.
        """
        return Model(then(self._source, Source.load(other), connect))

    def with_float_weights(self) -> Model:
        """A quantised model as a float one, so that all of it can train. Activations are no longer rounded."""
        return Model(with_float_weights(self._source))

    def astype(self, dtype: Any) -> Model:
        """The model in float16, float32 or float64: its weights, its inputs and outputs, and its arithmetic.

        Operators that the runtime lacks in float64 are written out in others. The few that cannot be
        compute in float32 between Casts, and a warning names them.
        """
        return Model(astype(self._source, float_type(dtype)))

    def with_lora(
        self,
        targets: Iterable[str] | str | None = None,
        rank: int = 8,
        alpha: float | None = None,
        dropout: float = 0.0,
        random_state: Any = None,
    ) -> Model:
        """The model with (alpha / rank)·B·A beside each target. Its outputs are the same, and only the adapters train.

        Args:
            targets: names or glob patterns of weights, nodes or layers; the end of a layer's path, such as
                `"q_proj"`, is enough. By default every linear layer but the last.
            rank: the inner size of the two factors.
            alpha: by default `rank`.
            dropout: the rate of dropout on each adapter's input, while it trains.
            random_state: a seed or a generator for the factor that does not start at zero.
        """
        return Model(lora.with_lora(self._source, targets, rank, alpha, dropout, random_state))

    def merge_lora(self) -> Model:
        """The original nodes, with the adapters folded into their weights.

        Quantised weights are rounded again, and a warning gives the error.
        """
        return Model(lora.merge_lora(self._source))

    def with_adapter(self, path: str | os.PathLike[str]) -> Model:
        """The model with the adapters of an `.onnx_adapter` file or a peft folder, in place of any that it has."""
        return Model(lora.with_adapter(self._source, path))

    def save_adapter(self, path: str | os.PathLike[str], base: str | os.PathLike[str] | None = None) -> None:
        """Write the adapters alone: as an `.onnx_adapter` file if `path` ends so, or else as a folder for peft.

        Args:
            base: where to write the model with empty adapter inputs, which ONNX Runtime needs to apply the file.
        """
        lora.save_adapter(self._source, path, base)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, atomically and without copying it in memory.

        The weights go to a side file if the source had one or the model passes 2 GB.
        """
        self._source.save(path, {})

    def to_proto(self) -> ModelProto:
        """A new `ModelProto` that holds all the data."""
        return self._source.to_proto()

    def _shared_source(self) -> Source:
        return Source.load(self._source)

    def __repr__(self) -> str:
        graph = self._source.proto.graph

        def listed(items: Any) -> str:
            types = {item.name: type_from_proto(item.type) for item in items}
            return ", ".join(f"{name}: {dtype_name(t.dtype)}{describe(t.shape)}" for name, t in types.items())

        inputs = [item for item in graph.input if item.name in self._source.inputs]
        return printable(f"<Model ({listed(inputs)}) -> ({listed(graph.output)})>")

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, "model": self._source.to_data()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _FORMAT_VERSION:
            raise ModelError(f"this model was pickled in format {state['version']} by a newer ortbridge; upgrade it")
        self._source = Source.from_data(state["model"])


Model.__module__ = "ortbridge"  # the name that pickles record
