"""Update rules, as chains of small pieces that turn gradients into the amounts to add to the weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.tensors import cast_like
from .parameters import Layout


class Moment(NamedTuple):
    """What a piece may read. It replaces the entries of `slots` that it owns."""

    weights: list[Value]
    slots: dict[str, list[Value]]
    rate: Value
    step: Value | None  # float64, counted from 1; there if a piece `counts_steps`
    layout: Layout


class Piece:
    slots: ClassVar[tuple[str, ...]] = ()  # tensors kept per weight, which start at zero; checkpoints hold these names
    counts_steps: ClassVar[bool] = False

    def update(self, amounts: list[Value], now: Moment) -> list[Value]:
        raise NotImplementedError


@dataclass(frozen=True)
class ClipByGlobalNorm(Piece):
    """As torch's `clip_grad_norm_`."""

    limit: float

    def update(self, amounts: list[Value], now: Moment) -> list[Value]:
        squares = [cast_like(op.ReduceSumSquare(amount, keepdims=0), now.rate) for amount in amounts]
        factor = op.Min(self.limit / (op.Sqrt(reduce(op.Add, squares)) + 1e-6), 1)
        return [amount * cast_like(factor, amount) for amount in amounts]


@dataclass(frozen=True)
class Descend(Piece):
    """Multiplies by minus the rate."""

    def update(self, amounts: list[Value], now: Moment) -> list[Value]:
        factor = -now.rate
        return [amount * cast_like(factor, amount) for amount in amounts]


@dataclass(frozen=True)
class Momentum(Piece):
    """scikit-learn's form, in which the velocity already includes the rate."""

    decay: float
    nesterov: bool
    slots = ("velocity",)

    def update(self, amounts: list[Value], now: Moment) -> list[Value]:
        def pushed(velocities: list[Value]) -> list[Value]:
            return [velocity * self.decay + amount for velocity, amount in zip(velocities, amounts, strict=True)]

        now.slots["velocity"] = velocities = pushed(now.slots["velocity"])
        return pushed(velocities) if self.nesterov else velocities


@dataclass(frozen=True)
class Adam(Piece):
    """Includes the rate. It keeps decayed sums, not means: the factors between the two go into two scalars."""

    beta_1: float
    beta_2: float
    epsilon: float
    slots = ("gradient_sum", "square_sum")
    counts_steps = True

    def update(self, amounts: list[Value], now: Moment) -> list[Value]:
        assert now.step is not None
        # As in torch, a weight that joined later counts its steps from there.
        firsts = now.layout.first_steps
        scalars = {n: self._scalars(now.step - n if n else now.step, now.rate) for n in dict.fromkeys(firsts)}
        sums = [old * self.beta_1 + g for old, g in zip(now.slots["gradient_sum"], amounts, strict=True)]
        squares = [old * self.beta_2 + g * g for old, g in zip(now.slots["square_sum"], amounts, strict=True)]
        now.slots.update(gradient_sum=sums, square_sum=squares)
        return [
            total / (op.Sqrt(square) + cast_like(floor, total)) * cast_like(factor, total)
            for total, square, (factor, floor) in zip(sums, squares, [scalars[n] for n in firsts], strict=True)
        ]

    def _scalars(self, step: Value, rate: Value) -> tuple[Value, Value]:
        first_count, second_count = (
            (1 - op.Pow(cast_like(beta, step), step)) / (1 - beta) for beta in (self.beta_1, self.beta_2)
        )
        root = op.Sqrt(second_count)
        return root / first_count * -cast_like(rate, root), root * self.epsilon


@dataclass(frozen=True)
class DecayWeights(Piece):
    """The decoupled decay of AdamW."""

    strength: float
    names: frozenset[str] | None = None  # None for all weights

    def update(self, amounts: list[Value], now: Moment) -> list[Value]:
        factor = now.rate * self.strength
        weights = now.weights if self.names is None else now.layout.select(now.weights, self.names)
        return [a if w is None else a - w * cast_like(factor, w) for a, w in zip(amounts, weights, strict=True)]


Chain = tuple[Piece, ...]


def slots_of(chain: Chain) -> list[str]:
    return [slot for piece in chain for slot in piece.slots]


def counts_steps(chain: Chain) -> bool:
    return any(piece.counts_steps for piece in chain)
