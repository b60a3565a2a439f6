"""The role of each float tensor that a model stores. ONNX does not mark parameters, so they are told by evidence."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..source import Source
from . import by_name, by_position, by_value
from .by_use import Candidate
from .survey import Survey

WEIGHT, FROZEN, STATISTIC, FIXED = "weight", "frozen", "statistic", "fixed"


class Reason(NamedTuple):
    """`is_new` marks the rows that version 0.1.0 lacked: without them, the table still makes its choice."""

    role: str
    text: str
    applies: Callable[[Survey, Candidate], bool]
    is_new: bool = False


def _new(role: str, text: str, applies: Callable[[Survey, Candidate], bool]) -> Reason:
    return Reason(role, text, applies, is_new=True)


def _is_typed_number(c: Candidate) -> bool:
    """Such as the 3 of a hard swish, which follows a convolution as a bias would."""
    if c.size != 1 or c.is_parameter() or not by_name.is_generated(c.name):
        return False
    return bool(c.value.item()) and by_value.is_formula(c.value)


_ADAPTER = _new(WEIGHT, "LoRA adapter", lambda _, c: bool(by_name.adapter_factor(c.name)))
_UNDER_ADAPTERS = _new(FROZEN, "weight of a model that has adapters", lambda _, c: True)

# The first row that applies decides.
REASONS = (
    Reason(STATISTIC, "running statistic of a BatchNormalization", lambda _, c: c.is_running_statistic()),
    Reason(FIXED, "empty", lambda _, c: c.size == 0),
    Reason(WEIGHT, "coefficients of a linear model", lambda _, c: c.is_coefficients()),
    Reason(FIXED, "unused", lambda _, c: not c.uses and not c.is_read()),
    Reason(FIXED, "setting: an exponent, bound, scale, frequency or the like", lambda _, c: not c.is_read()),
    _ADAPTER,
    Reason(FIXED, "mask", lambda _, c: c.is_mask()),
    Reason(FIXED, "cosines or sines of rotary positions", lambda s, c: c.name in s.rotary_tables),
    _new(FIXED, "Fourier, cosine, constant-Q or mel basis", lambda s, c: c.name in s.bases),
    _new(FIXED, "symmetric filter, such as a blur", lambda s, c: c.name in s.filters),
    _new(FIXED, "ramp that takes the mean of a distribution", lambda s, c: c.name in s.ramps),
    _new(FIXED, "window function", lambda _, c: not c.is_parameter() and by_value.is_window(c.value)),
    _new(FIXED, "stands in for a scale or bias that the layer lacks", by_position.is_filler),
    _new(FIXED, "preprocessing before the first learned layer", by_position.is_preprocessing),
    _new(FIXED, "statistic of a normalisation written as arithmetic", by_position.is_statistic),
    _new(FIXED, "grid, anchors or strides", by_position.is_geometry),
    _new(FIXED, "the 1 of 1 + gamma", lambda _, c: c.is_offset_of_a_factor()),
    _new(FIXED, "number from a formula", lambda _, c: _is_typed_number(c)),
    _new(FIXED, "one value throughout: padding, a first state or a mask that hides nothing", by_position.is_blank),
    _new(FIXED, "a layer's result for a first state of zeros", lambda _, c: c.is_folded_result()),
    Reason(WEIGHT, "parameter of a product, normalisation or recurrence", lambda _, c: c.is_parameter()),
    Reason(WEIGHT, "bias of a weighted sum", lambda _, c: c.is_single_bias()),
    _new(WEIGHT, "learned number that scales or shifts a layer", by_position.is_learned_number),
    _new(WEIGHT, "learned number that divides or gates a layer", by_position.is_learned_gate),
    Reason(FIXED, "single number: an epsilon, factor or divisor", lambda _, c: c.size == 1),
    Reason(WEIGHT, "table, scale or shift that the model computes with", lambda _, c: True),
)

_KNOWN: WeakKeyDictionary[Source, dict[bool, dict[str, Reason]]] = WeakKeyDictionary()


def reasons(source: Source, *, former: bool = False) -> dict[str, Reason]:
    """The row that decides each stored tensor, in graph order; with `former`, as version 0.1.0 decided."""
    if source not in _KNOWN:
        survey = Survey(source)
        present, earlier = {}, {}
        for name, candidate in survey.candidates.items():
            present[name] = row = next(row for row in REASONS if row.applies(survey, candidate))
            if row.is_new:
                row = next(row for row in REASONS if not row.is_new and row.applies(survey, candidate))
            earlier[name] = row
        if any(row is _ADAPTER and source.value(name).any() for name, row in present.items()):
            present |= {n: _UNDER_ADAPTERS for n, row in present.items() if row.role == WEIGHT and row is not _ADAPTER}
        _KNOWN[source] = {False: present, True: earlier}
    return _KNOWN[source][former]
