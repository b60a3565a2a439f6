"""From an ONNX model to a torch.autograd.Function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from onnx import ModelProto

from .._autodiff.cut import Joint
from .._compile.forward import Forward
from .._compile.model_function import ModelFunction
from .._ir.writing import Names, write
from .._model.reading import ModelLike
from .._model.source import Source
from .._model.weights import select_weights
from .._tracing.modes import Mode
from ..errors import ModelError
from .function import OrtFunction
from .settings import Settings
from .tensor_function import TensorFunction


class TorchOrtFactory:
    """Makes a `torch.autograd.Function` whose forward and backward passes run in ONNX Runtime.

    Args:
        onnx_model: a `ModelProto`, its bytes or its path. It is never changed.
        weights_to_train: names or glob patterns of the weights that `apply` takes, in that order; by
            default all of `trainable_weights(model)`. The others keep the model's values.
        input_names: the inputs that `apply` takes, in that order; by default the model's.
        output_names: the tensors that it returns, which may be inner ones; by default the model's outputs.
        class_name: the name of the class, and of its events and profiler ranges.
        sess_options: `onnxruntime.SessionOptions` to use in place of ortbridge's.
        providers: a provider list, `"cpu"`, `"cuda"`, `"cuda:1"` or a `torch.device`; by default the
            device of the tensors.
        provider_options: a dictionary of options for each provider.
        run_options: `onnxruntime.RunOptions` for every run.
        device_index: the GPU that a bare `"cuda"` means.
        gradients: `"onnxruntime"` takes the gradient graph from onnxruntime-training.
    """

    def __init__(
        self,
        onnx_model: ModelLike,
        weights_to_train: Iterable[str] | None = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        class_name: str | None = None,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        run_options: Any = None,
        *,
        device_index: int = 0,
        gradients: str = "ortbridge",
    ) -> None:
        self._settings = Settings(providers, provider_options, sess_options, run_options, device_index, gradients)
        self._settings.check()
        self._source = source = Source.load(onnx_model)
        self._weight_names = select_weights(source, weights_to_train)
        self._input_names = as_names(input_names, source.inputs)
        self._output_names = as_names(output_names, source.output_names)
        self._class_name = class_name or "TorchOrtFunction"

    def create_class(self, *, keep_models: bool = False) -> type[torch.autograd.Function]:
        """The Function. Call it as `cls.apply(*inputs, *weights)`; it returns a tensor, or a tuple of several.

        `cls.input_names`, `cls.weight_names` and `cls.output_names` give the order. With `keep_models`,
        `cls._trained_onnx` is the joint graph of the forward pass and the weights' gradients.
        """
        inputs, weights, outputs = self._input_names, self._weight_names, self._output_names
        model = ModelFunction(Forward(self._source, Mode()), inputs, weights, outputs)
        function = TensorFunction(self._class_name, model, self._settings)
        joint = None
        if keep_models or self._settings.gradients == "ortbridge":
            joint = model.differentiate(range(len(inputs), len(inputs) + len(weights)))
        count = len(outputs)

        def apply(*tensors: torch.Tensor) -> Any:
            if torch.compiler.is_compiling():
                return torch.compiler.disable(apply)(*tensors)
            results = function(tensors)
            return results[0] if count == 1 else results[:count]

        members = {
            "__module__": "ortbridge",
            "apply": staticmethod(apply),
            "input_names": list(inputs),
            "weight_names": list(weights),
            "output_names": list(outputs),
        }
        if keep_models:
            members["_trained_onnx"] = _written(joint, [*inputs, *weights], outputs)
        return type(self._class_name, (OrtFunction,), members)


def as_names(names: Iterable[str] | None, default: Iterable[str]) -> list[str]:
    return list(default if names is None else [names] if isinstance(names, str) else names)


def _written(joint: Joint | None, inputs: list[str], outputs: list[str]) -> ModelProto:
    if joint is None:
        raise ModelError("keep_models needs the ranks of the model's inputs, which it does not declare")
    free = Names([*inputs, *outputs])
    inputs = inputs + [free.claim("dropout_keys") for _ in range(len(inputs), joint.input_count)]
    outputs = outputs + [free.claim("batch_statistic") for _ in range(len(outputs), joint.output_count)]
    seeds = [free.claim(f"{outputs[position]}_grad") for position in joint.seeded]
    gradients = [free.claim(f"{inputs[position]}_grad") for position in joint.reached]
    return write(joint.graph, inputs + seeds, outputs + gradients).model
