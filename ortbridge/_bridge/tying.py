"""Making equal weights one Parameter."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import nn

from ..errors import InputError
from .holder import TensorHolder


class _Member(NamedTuple):
    position: int
    name: str
    parameter: nn.Parameter
    is_flipped: bool  # against the first of its group


def tie_weights(*modules: nn.Module) -> list[list[tuple[int, str]]]:
    """Make weights of equal value, also transposed, one Parameter, within each `OnnxModule` and across them.

    Call it after moving the modules to their device, and before making an optimiser. A group trains if any
    of its members did. Tensors filled with one number are left alone, since fresh layers start out equal.

    Returns:
        The groups, each a list of (the module's position among the arguments, the weight's name).
    """
    holders = [module for module in modules if isinstance(module, TensorHolder)]
    if len(holders) < len(modules) or len(set(holders)) < len(holders):
        raise InputError("tie_weights takes OnnxModules, each once and each as an argument of its own")
    candidates: dict[object, list[list[_Member]]] = defaultdict(list)
    for position, module in enumerate(holders):
        for name, key in module._keys.items():
            parameter = module._parameters.get(key)
            if parameter is None or not parameter.numel():
                continue
            low, high = (bound.item() for bound in parameter.detach().aminmax())
            if low < high:
                alike = candidates[parameter.dtype, parameter.device, tuple(sorted(parameter.shape)), low, high]
                _add(alike, _Member(position, name, parameter, False))
    groups = [group for alike in candidates.values() for group in alike if len(group) > 1]
    for group in groups:
        shared = group[0].parameter.requires_grad_(any(member.parameter.requires_grad for member in group))
        for position, name, _, is_flipped in group[1:]:
            holders[position]._replace_weight(name, shared, is_flipped != (name in holders[position]._transposed))
    return [[(member.position, member.name) for member in group] for group in groups]


def _add(groups: list[list[_Member]], member: _Member) -> None:
    tensor = member.parameter
    for group in groups:
        if torch.equal(group[0].parameter, tensor):
            return group.append(member)
        if tensor.ndim == 2 and torch.equal(group[0].parameter, tensor.T):
            return group.append(member._replace(is_flipped=True))
    return groups.append([member])
