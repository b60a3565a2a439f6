"""The half of a module that holds a model's stored tensors: Parameters, buffers and state dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import unquote

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._model.aliases import aliases
from .._model.former import former_choice, warn_of_former_choice
from .._model.protos import unknown_name
from .._model.roles.by_name import adapter_factor
from .._model.source import Source
from .._model.weights import default_weights, running_statistics, select_weights
from ..errors import ModelError
from .crossing import to_torch
from .stored_form import state_key


class TensorHolder(nn.Module):
    _source: Source
    _keys: dict[str, str]  # the attribute for each stored tensor that is held
    _optional: list[str]  # those that a state dict may lack
    _transposed: frozenset[str]  # those tied to a Parameter that is their transpose
    _functions: dict[Any, Any]  # what has been built for the tensors as they are held now
    # Where version 0.1.0 chose otherwise: whether it trained the tensor, or None if it did not hold it.
    _former: Mapping[str, bool | None] = {}

    def _hold_weights(self, source: Source, weights_to_train: Iterable[str] | None) -> None:
        self._source, self._keys, self._transposed, self._functions = source, {}, frozenset(), {}
        defaults, statistics = default_weights(source), set(running_statistics(source))
        wanted = weights_to_train if isinstance(weights_to_train, str | None) else list(weights_to_train)
        trained = set(select_weights(source, wanted))
        weights = {*defaults, *trained}
        if (held := former_choice(source, None)) is not None:
            former = former_choice(source, wanted)
            was_trained = trained if former is None else set(former)
            before = {name: name in was_trained for name in (*held, *was_trained)}
            now = {name: name in trained for name in weights}
            self._former = {name: before.get(name) for name in source.stored if before.get(name) != now.get(name)}
        # Under adapters, a state dict that lacks a weight was made with the file's value, which is not kept here.
        is_adapted = any(map(adapter_factor, defaults))
        self._optional = [] if is_adapted else sorted(weights - {*defaults, *statistics})
        for name in source.stored:
            if name in weights or name in statistics:
                tensor = to_torch(source.value(name))
                self._hold(name, nn.Parameter(tensor, name in trained) if name in weights else tensor)
                source.release([name])  # one at a time, so that the model never exists twice

    def _hold(self, name: str, tensor: torch.Tensor) -> None:
        # Not through register_parameter, which refuses a key that is the name of one of our newer methods.
        key = self._keys[name] = state_key(name)
        if isinstance(tensor, nn.Parameter):
            self._parameters[key] = tensor
        else:
            self._buffers[key] = tensor
        self._functions = {}

    def _held(self, key: str) -> Any:
        tensor = self._parameters.get(key, self._buffers.get(key))
        return getattr(self, key) if tensor is None else tensor

    def _next_value(self, key: str) -> torch.Tensor:
        """What the next call will use. torch's older reparametrisations refresh a weight only in a forward hook."""
        if key not in vars(self):
            return self._held(key)
        for hook in self._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod) and hook._tensor_name == key:
                return hook.apply_mask(self)
            if isinstance(hook, WeightNorm) and hook.name == key:
                return hook.compute_weight(self)
            if isinstance(hook, SpectralNorm) and hook.name == key:
                return hook.compute_weight(self, do_power_iteration=False)
        return self._held(key)

    def _values(self) -> dict[str, torch.Tensor]:
        """The present value of each held tensor, in the model's shape."""
        known = (BasePruningMethod, WeightNorm, SpectralNorm)
        has_other_hooks = not all(isinstance(hook, known) for hook in self._forward_pre_hooks.values())
        values = {}
        for name, key in self._keys.items():
            value = self._next_value(key)
            if has_other_hooks and value is vars(self).get(key):
                raise ModelError(
                    f"the weight {name!r} is a plain tensor that a forward hook may recompute, so its value may be "
                    "stale; remove the hook, or use torch.nn.utils.parametrize"
                )
            values[name] = value.T if name in self._transposed else value
        return values

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        """The Parameters, frozen ones included, by ONNX name. Assigning to an entry replaces the module's Parameter."""
        held = {name: self._next_value(key) for name, key in self._keys.items() if key not in self._buffers}
        return _Weights(held, self._replace_weight, lambda: aliases(self._source, held))

    def _replace_weight(self, name: str, parameter: Any, transposed: bool | None = None) -> None:
        """By default, a Parameter of the old one's shape lies the same way round."""
        key = self._keys.get(name)
        if key is None or key in self._buffers:
            raise ModelError(unknown_name("weight", name, self.weights))
        if not isinstance(parameter, nn.Parameter) or key not in self._parameters:
            raise TypeError(
                f"the weight {name!r} can be replaced only by an nn.Parameter, and not while reparametrised"
            )
        if parameter is not self._parameters[key]:
            if transposed is None:
                transposed = name in self._transposed and parameter.shape == self._held(key).shape
            self._parameters[key] = parameter
            self._transposed = self._transposed - {name} | ({name} if transposed else set())
            self._functions = {}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Tied weights are stored as if they were not: each in its own shape, and in memory of its own."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        seen = set()
        for name, key in self._keys.items():
            if (parameter := self._parameters.get(key)) is not None:
                if name in self._transposed or id(parameter) in seen:
                    value = parameter.T if name in self._transposed else parameter
                    copy = value if keep_vars else value.detach().clone(memory_format=torch.contiguous_format)
                    destination[prefix + key] = copy
                seen.add(id(parameter))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """Any stored tensor may be in a state dict, whether or not this module would have held it."""
        self._follow_former_choice(lambda name: prefix + state_key(name) in state_dict)
        for key in state_dict:
            name = unquote(key[len(prefix) :])
            if key != prefix + state_key(name or "?"):
                continue
            if name in self._transposed:
                state_dict[key] = state_dict[key].T
            elif name in self._source.stored and name not in self._keys:
                self._hold(name, self._like_the_others(to_torch(self._source.value(name))))
                self._optional.append(name)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        optional = {prefix + state_key(name) for name in self._optional}
        missing[:] = [key for key in missing if key not in optional]

    def _follow_former_choice(self, is_stored: Callable[[str], bool]) -> None:
        """For a state dict with just the tensors that version 0.1.0 held, take on that version's Parameters."""
        former, present = self._former, [name for name in self._keys if name not in self._optional]
        expected = dict.fromkeys(present, True) | {name: trained is not None for name, trained in former.items()}
        if not former or any(is_stored(name) != is_held for name, is_held in expected.items()):
            return
        advice = "Create the optimiser after load_state_dict, so that it has the same Parameters."
        warn_of_former_choice("this state dict", [n for n in expected if expected[n]], present, advice)
        for name, is_trained in former.items():
            if is_trained is None:  # a single number, which the source still has
                self._parameters.pop(self._keys.pop(name), None)
            elif self._keys.get(name) in self._parameters:
                self._held(self._keys[name]).requires_grad_(is_trained)
            else:
                self._buffers.pop(state_key(name), None)
                self._hold(name, nn.Parameter(self._like_the_others(to_torch(self._source.value(name))), is_trained))
        # An optimiser's state is stored by position.
        self._keys = {name: self._keys[name] for name in self._source.stored if name in self._keys}
        self._parameters.update({k: self._parameters.pop(k) for k in self._keys.values() if k in self._parameters})
        self._former, self._functions = {}, {}

    def _like_the_others(self, tensor: torch.Tensor) -> torch.Tensor:
        other = next(self.parameters(), next(self.buffers(), tensor))
        return tensor.to(other.device)


class _Weights(dict[str, Any]):
    def __init__(
        self, weights: dict[str, Any], replace: Callable[[str, Any], None], paths: Callable[[], dict[str, str]]
    ) -> None:
        super().__init__(weights)
        self._replace, self._paths = replace, paths

    def __missing__(self, alias: str) -> Any:
        return self[self._paths()[alias]]

    def __setitem__(self, name: str, parameter: Any) -> None:
        name = name if name in self else self._paths().get(name, name)
        self._replace(name, parameter)
        super().__setitem__(name, parameter)

    def update(self, *mapping: Any, **by_name: Any) -> None:
        for name, parameter in dict(*mapping, **by_name).items():
            self[name] = parameter

    def __ior__(self, other: Any) -> _Weights:  # type: ignore[misc, override]
        self.update(other)
        return self

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
