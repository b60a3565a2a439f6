"""An ONNX model as a torch.nn.Module."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import torch
from onnx import ModelProto
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._graph.dims import describe
from .._graph.protos import printable, scopes, unknown_name
from .._graph.reading import Model
from .._graph.source import Source
from .._graph.types import Type, dtype_name
from .._graph.weights import default_weights, running_statistics, select_weights
from ..errors import InputError, ModelError
from .crossing import to_numpy, to_torch
from .factory import as_names
from .model_function import ModelFunction
from .modes import Mode
from .settings import Settings
from .stored_form import FORMAT_VERSION, options_from_data, options_to_data, state_key


class OnnxModule(nn.Module):
    """An ONNX model whose weights are Parameters, and whose forward and backward passes run in ONNX Runtime.

    Call it with the model's inputs, by position or by name. It returns a tensor, or a tuple in output order.

    Args:
        model: a `ModelProto`, its bytes or its path. It is never changed.
        weights_to_train: names or glob patterns; by default all of `trainable_weights(model)`. The other
            weights are Parameters too, with `requires_grad=False`.
        outputs: the tensors to return, which may be inner ones; by default the model's outputs.
        providers: a provider list, `"cpu"`, `"cuda"`, `"cuda:1"` or a `torch.device`; by default the
            device of the tensors.
        sess_options: `onnxruntime.SessionOptions` to use in place of ortbridge's.
        batch_norm: `"train"` makes BatchNormalization use batch statistics and update its buffers under
            `.train()`. With `"file"`, only nodes that were exported in training mode do.
        dropout: the same for Dropout, whose masks follow `torch.manual_seed`.
    """

    def __init__(
        self,
        model: Model,
        weights_to_train: Iterable[str] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        providers: Any = None,
        sess_options: Any = None,
        batch_norm: str = "file",
        dropout: str = "file",
    ) -> None:
        super().__init__()
        for option, choice in (("batch_norm", batch_norm), ("dropout", dropout)):
            if choice not in ("file", "train"):
                raise InputError(f"{option} must be 'file' or 'train', not {choice!r}")
        self._settings = Settings(providers, sess_options=sess_options)
        self._settings.check()
        self._source = source = Source.load(model)
        self._output_names = as_names(outputs, source.output_names)
        self._training_mode = Mode(batch_norm, dropout)
        self._functions: dict[Mode, ModelFunction] = {}
        self._keys: dict[str, str] = {}

        defaults, statistics = default_weights(source), set(running_statistics(source))
        trained = set(defaults if weights_to_train is None else select_weights(source, weights_to_train))
        weights = {*defaults, *trained}
        self._optional = sorted(weights - {*defaults, *statistics})
        for name in source.stored:
            if name in weights or name in statistics:
                self._hold(name, to_torch(source.value(name)), name in weights, name in trained)
        source.release(self._keys)
        first = len(source.inputs)
        self._function().differentiate([first + i for i, name in enumerate(self._keys) if name in trained])

    def _hold(self, name: str, tensor: torch.Tensor, is_weight: bool, is_trained: bool) -> None:
        key = self._keys[name] = state_key(name)
        if is_weight:
            self.register_parameter(key, nn.Parameter(tensor, requires_grad=is_trained))
        else:
            self.register_buffer(key, tensor)
        self._functions = {}

    @property
    def input_names(self) -> list[str]:
        """The inputs, in the order of positional arguments."""
        return list(self._source.inputs)

    @property
    def output_names(self) -> list[str]:
        """The outputs, in the order they are returned."""
        return list(self._output_names)

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        """The Parameters, frozen ones included, by ONNX name."""
        return {name: getattr(self, key) for name, key in self._keys.items() if key not in self._buffers}

    @cached_property
    def _has_modes(self) -> bool:
        nodes = (node for scope in scopes(self._source.proto) for node in scope.node)
        return any(node.op_type in ("BatchNormalization", "Dropout") for node in nodes)

    def _function(self) -> ModelFunction:
        mode = self._training_mode if self.training else Mode("eval", "eval")
        if not self._has_modes:
            mode = Mode()
        if mode not in self._functions:
            self._functions[mode] = ModelFunction(
                type(self).__name__,
                self._source,
                self.input_names,
                list(self._keys),
                self._output_names,
                self._settings,
                mode,
            )
        return self._functions[mode]

    def forward(self, /, *inputs: torch.Tensor, **inputs_by_name: torch.Tensor) -> Any:
        """Run the model."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(inputs, inputs_by_name)
        return self._run(inputs, inputs_by_name)

    def _run(self, inputs: Sequence[torch.Tensor], by_name: Mapping[str, torch.Tensor]) -> Any:
        if by_name or len(inputs) != len(self._source.inputs):
            inputs = _arrange(self.input_names, inputs, by_name)
        function, parameters = self._function(), self._parameters
        held: list[Any] = [parameters[key] if key in parameters else getattr(self, key) for key in self._keys.values()]
        if function.updates:
            # The call saves its inputs, and the buffers are about to change.
            updated = {name for name, _ in function.updates}
            held = [t.clone() if name in updated else t for name, t in zip(self._keys, held, strict=True)]
        results, count = function([*inputs, *held]), len(self._output_names)
        if function.updates:
            with torch.no_grad():
                for (name, momentum), statistic in zip(function.updates, results[count:], strict=True):
                    getattr(self, self._keys[name]).lerp_(statistic, 1 - momentum)
        return results[0] if count == 1 else results[:count]

    def to_onnx(self, path: str | os.PathLike[str] | None = None) -> ModelProto:
        """The original model with the current values, also saved to `path` if one is given.

        Saving is atomic. The weights go to a side file if the source had one or the model passes 2 GB.
        """
        values = {name: to_numpy(getattr(self, key)) for name, key in self._keys.items()}
        if path is not None:
            self._source.save(path, values)
        return self._source.with_values(values)

    def extra_repr(self) -> str:
        def listed(names: Iterable[str], types: Iterable[Type]) -> str:
            pairs = zip(names, types, strict=False)
            return ", ".join(f"{printable(name)}: {dtype_name(t.dtype)}{describe(t.shape)}" for name, t in pairs)

        weights = self.weights.values()
        total, trained = sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)
        return (
            f"inputs: {listed(self._source.inputs, self._source.inputs.values())}\n"
            f"outputs: {listed(self._output_names, (value.type for value in self._function().graph.outputs))}\n"
            f"parameters: {total:,} in {len(weights)} tensors, {trained:,} trainable; buffers: {len(self._buffers)}"
        )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """Any stored tensor may be in a state dict, whether or not this module would have held it."""
        for key in state_dict:
            name = unquote(key[len(prefix) :])
            if key == prefix + state_key(name or "?") and name in self._source.stored and name not in self._keys:
                device = next(iter(self.state_dict().values()), torch.empty(0)).device
                self._hold(name, to_torch(self._source.value(name)).to(device), False, False)
                self._optional.append(name)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        optional = {prefix + state_key(name) for name in self._optional}
        missing[:] = [key for key in missing if key not in optional]

    def __getstate__(self) -> dict[str, Any]:
        providers = self._settings.providers
        own = {
            "version": FORMAT_VERSION,
            "model": self._source.to_data(),
            "outputs": self._output_names,
            "held": list(self._keys),
            "optional": self._optional,
            "providers": str(providers) if isinstance(providers, torch.device) else providers,
            "sess_options": options_to_data(self._settings.sess_options),
            **self._training_mode._asdict(),
        }
        return {k: v for k, v in super().__getstate__().items() if k not in _REBUILT} | {"ortbridge": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = state["ortbridge"]
        if own["version"] > FORMAT_VERSION:
            raise ModelError(
                f"this module was saved in format {own['version']} by a newer ortbridge; upgrade to load it"
            )
        super().__setstate__({key: value for key, value in state.items() if key != "ortbridge"})
        self._source = Source.from_data(own["model"])
        self._output_names, self._optional = list(own["outputs"]), list(own["optional"])
        self._keys = {name: state_key(name) for name in own["held"]}
        self._settings = Settings(own["providers"], sess_options=options_from_data(own["sess_options"]))
        self._training_mode = Mode(own["batch_norm"], own["dropout"])
        self._functions = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> OnnxModule:
        """Shares the session options, parts of which (custom operators) cannot be read back and pickled."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        # torch disables `__getstate__` in the class that it gives a module with parametrizations.
        plain: Any = type_before_parametrizations(self)
        twin.__setstate__(copy.deepcopy(plain.__getstate__(self), memo))
        twin._settings = self._settings
        return twin


OnnxModule.__module__ = "ortbridge"  # the name that pickles record

_REBUILT = ("_source", "_output_names", "_optional", "_keys", "_settings", "_training_mode", "_functions", "_has_modes")


def _arrange(names: list[str], inputs: Sequence[Any], by_name: Mapping[str, Any]) -> list[Any]:
    if len(inputs) > len(names):
        raise InputError(f"the model takes {len(names)} input(s), {names}, but got {len(inputs)}")
    for name in by_name:
        if name not in names:
            raise InputError(unknown_name("input", name, names))
        if name in names[: len(inputs)]:
            raise InputError(f"the input {name!r} was given both by position and by name")
    if missing := [name for name in names[len(inputs) :] if name not in by_name]:
        raise InputError(f"missing input(s) {missing}; the model takes {names}")
    return [*inputs, *(by_name[name] for name in names[len(inputs) :])]
