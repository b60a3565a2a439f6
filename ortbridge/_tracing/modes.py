"""BatchNormalization and Dropout under `.train()` and `.eval()`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from .._ir.builder import like, literal, op
from .._ir.graph import Value, context
from .._ir.tensors import arange, cast, cast_like, keep_where, reshape_like
from .._ir.types import DOUBLE, INT64
from .._model.roles.by_name import is_adapter_dropout
from ..errors import InputError, UnsupportedOperatorError
from .expansions.standard import normalise_batch
from .user_rules import Rules

KEY_LIMIT = 2**31 - 1  # a prime
KEYS_PER_MASK = 4


class Mode(NamedTuple):
    """What each kind of node does: "file" (as its attributes say), "train" or "eval"."""

    batch_norm: str = "file"
    dropout: str = "file"

    @classmethod
    def for_training(cls, batch_norm: str, dropout: str) -> Mode:
        """From the user's arguments."""
        for option, choice in (("batch_norm", batch_norm), ("dropout", dropout)):
            if choice not in ("file", "train"):
                raise InputError(f"{option} must be 'file' or 'train', not {choice!r}")
        return cls(batch_norm, dropout)


EVAL = Mode("eval", "eval")


def _uniform_integers(keys: Value, x: Value) -> Value:
    """A number below the prime for each element of `x`: a cubic with random coefficients, at its position.

    Any four of them are independent. The runtime's own generator is not used, since torch cannot seed it
    and its first draws repeat; nor are masks fed whole, since their shapes are known only inside the graph.
    """
    positions = arange(op.Size(x))
    result = op.Gather(keys, 0)
    for degree in range(1, KEYS_PER_MASK):
        result = (result * positions + op.Gather(keys, degree)) % KEY_LIMIT
    return reshape_like(result, x)


class ModeSwitch:
    """Replaces those nodes during one trace, and records what the caller must then feed and update."""

    def __init__(self, mode: Mode, keys: Value, rules: Rules) -> None:
        self._mode, self._keys, self._rules = mode, keys, rules
        self.masks = 0
        self.updates: list[tuple[Value, Value, float]] = []  # running statistic, the batch's, momentum

    def __call__(self, op_type: str, inputs: list[Any], attrs: dict[str, Any], is_nested: bool) -> list[Value] | None:
        if op_type == "Dropout":
            return self._dropout(is_nested, *inputs)
        if op_type == "BatchNormalization":
            return self._batch_norm(is_nested, attrs, *inputs)
        return None

    def trains(self, op_type: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> bool:
        """Whether such a node is put in training mode, or left for an input to switch."""
        if op_type == "BatchNormalization":
            choice, in_file = self._mode.batch_norm, bool(attrs.get("training_mode"))
        elif op_type == "Dropout":
            training = inputs[2] if len(inputs) > 2 else None
            if training is not None and training.data is None:
                return True
            choice, in_file = self._mode.dropout, training is not None and bool(training.data)
            # An adapter's Dropout is idle in the file, which gets deployed, but was asked for to train with.
            in_file |= any(isinstance(rate, Value) and is_adapter_dropout(rate.name or "") for rate in inputs[1:2])
        else:
            return False
        return choice == "train" or (choice == "file" and in_file)

    def _dropout(self, is_nested: bool, x: Value, ratio: Any = None, training: Any = None) -> list[Value] | None:
        is_switched = training is not None and training.data is None  # by an input, which decides
        in_file = training is not None and (is_switched or bool(training.data))
        if not self.trains("Dropout", [x, ratio, training], {}):
            return list(op.Dropout(x, outputs=2)) if in_file else None
        if is_nested:
            return None if in_file else _refuse_nested("dropout")
        _refuse_users_rule("Dropout", self._rules)
        rate = cast(ratio, DOUBLE) if isinstance(ratio, Value) else literal(0.5 if ratio is None else ratio, DOUBLE)
        if is_switched:
            rate = keep_where(training, rate)
        mask = _uniform_integers(op.Gather(self._keys, self.masks), x) >= cast(rate * KEY_LIMIT, INT64)
        self.masks += 1
        gain = cast_like(1 / op.Max(1 - rate, like(1 / KEY_LIMIT, rate)), x)
        return [keep_where(mask, x * gain), mask]

    def _batch_norm(self, is_nested: bool, attrs: dict[str, Any], x: Value, *rest: Value) -> list[Value] | None:
        scale, bias, mean, var = rest
        in_file, epsilon = bool(attrs.get("training_mode")), attrs.get("epsilon", 1e-5)
        if not self.trains("BatchNormalization", rest, attrs):
            return [op.BatchNormalization(x, *rest, epsilon=epsilon), mean, var, mean, var] if in_file else None
        if is_nested:
            return _refuse_nested("batch_norm")
        _refuse_users_rule("BatchNormalization", self._rules)
        momentum = attrs.get("momentum", 0.9)
        outputs, batch_mean, batch_var = normalise_batch(x, scale, bias, mean, var, epsilon, momentum)
        samples = cast_like(op.Size(x) // op.Max(op.Size(scale), 1), batch_var)
        # Like torch, and unlike ONNX's own outputs, the buffer gets the unbiased variance.
        unbiased = batch_var * (samples / op.Max(samples - 1, 1))
        self.updates += [(mean, cast_like(batch_mean, mean), momentum), (var, cast_like(unbiased, var), momentum)]
        return outputs


def _refuse_users_rule(op_type: str, rules: Rules) -> None:
    if ("", op_type) in rules:
        raise UnsupportedOperatorError(
            f"the registered gradient rule of {op_type} cannot apply in training mode, where other operators stand "
            "in for the node"
        )


def _refuse_nested(option: str) -> NoReturn:
    origin = context().origin
    raise UnsupportedOperatorError(
        f"node {origin and origin.node!r} is inside an If, Loop or Scan, or a function with a registered gradient, "
        f"where {option} cannot be put in training mode; use the module under .eval()"
    )
