"""The `LearningRate*` classes: each is a schedule for the rate and an update rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from sklearn.base import BaseEstimator

from ...errors import InputError
from ..settings import choice, number, public, whole
from .updates import Adam, Chain, ClipByGlobalNorm, DecayWeights, Descend, Momentum

Schedule = Callable[[int], float]
Selector = Callable[[Any, str], frozenset[str]]  # from names or patterns, and the setting's name, to trained weights


@dataclass(eq=False, repr=False)
class LearningRate(BaseEstimator):
    """Being an estimator lets a search set `learning_rate__eta0`."""

    eta0: float = 0.01
    alpha: float = 1e-4
    power_t: float = 0.25
    learning_rate: str | Schedule = "invscaling"
    _: KW_ONLY
    warmup: int = 0
    clip_norm: float | None = None
    unit: str = "epoch"

    def _pieces(self, select: Selector) -> Chain:
        raise NotImplementedError

    def _chain(self, select: Selector) -> Chain:
        if self.clip_norm is None:
            return self._pieces(select)
        return (ClipByGlobalNorm(number("clip_norm", self.clip_norm, positive=True)), *self._pieces(select))

    @property
    def _is_per_step(self) -> bool:
        return choice("unit", self.unit, ("epoch", "step")) == "step"

    def _schedule(self, max_iter: int, steps_per_epoch: int | None) -> Schedule:
        """The rate as a function of the number of the epoch, or of the step."""
        warmup, length = whole("warmup", self.warmup, least=0), max_iter
        if self._is_per_step:
            if steps_per_epoch is None and self.learning_rate == "cosine":
                raise InputError(
                    "a cosine schedule by step needs the number of batches, but the stream has no len(); give the "
                    "schedule as a function of the step"
                )
            length *= steps_per_epoch or 1
        after = self._schedule_after_warmup(max(length - warmup, 1))
        if not warmup:
            return after
        return lambda t: after(t - warmup) if t >= warmup else after(0) * (t + 1) / (warmup + 1)

    def _schedule_after_warmup(self, length: int) -> Schedule:
        if callable(own := self.learning_rate):
            return lambda t: number(f"the rate that the schedule gives for {self.unit} {t}", own(t))
        kind = choice("learning_rate", own, ("constant", "invscaling", "optimal", "cosine"))
        eta0 = number("eta0", self.eta0)
        if kind == "invscaling":
            power = number("power_t", self.power_t)
            return lambda t: eta0 / (t + 1) ** power
        if kind == "optimal":
            alpha = number("alpha", self.alpha, positive=True)
            t0 = 2 * (1 + alpha**0.25) / alpha
            return lambda t: eta0 * t0 / (t0 + t)
        if kind == "cosine":
            return lambda t: eta0 * (1 + math.cos(math.pi * t / length)) / 2
        return lambda t: eta0


@public
class LearningRateSGD(LearningRate):
    """Plain stochastic gradient descent.

    Args:
        eta0: the first rate.
        alpha: sets the pace of the `"optimal"` schedule. It is not a penalty.
        power_t: the exponent of the `"invscaling"` schedule.
        learning_rate: `"constant"`; `"invscaling"`, eta0/(epoch+1)^power_t; `"optimal"`, eta0·t0/(t0+epoch)
            with t0 = 2(1+alpha^¼)/alpha; `"cosine"`, from eta0 to zero over the trainer's `max_iter`; or a
            function from the epoch, counted from 0, to the rate.
        warmup: the number of epochs over which the rate rises linearly, before the schedule starts.
        clip_norm: if given, gradients are scaled down so that their joint norm is at most this.
        unit: `"step"` counts the warm-up and the schedule in steps, in place of epochs.
    """

    def _pieces(self, select: Selector) -> Chain:
        return (Descend(),)


@public
@dataclass(eq=False, repr=False)
class LearningRateSGDNesterov(LearningRate):
    """Gradient descent with scikit-learn's momentum update. The other arguments are `LearningRateSGD`'s.

    Args:
        momentum: the share of the velocity that each step keeps.
        nesterov: whether to use Nesterov's look-ahead.
    """

    momentum: float = 0.9
    nesterov: bool = True

    def _pieces(self, select: Selector) -> Chain:
        momentum = number("momentum", self.momentum, below=1)
        nesterov = bool(choice("nesterov", self.nesterov, (True, False)))
        return (Descend(), Momentum(momentum, nesterov)) if momentum else (Descend(),)


@public
class LearningRateAdam(LearningRate):
    """torch's `AdamW`, which is Adam when `weight_decay` is 0. The schedules are `LearningRateSGD`'s.

    Args:
        decay: names or glob patterns of the weights that `weight_decay` applies to; by default all that are trained.
    """

    decay: Iterable[str] | str | None = None  # which pickles from before this setting lack

    def __init__(
        self,
        eta0: float = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        learning_rate: str | Schedule = "constant",
        *,
        alpha: float = 1e-4,
        power_t: float = 0.25,
        warmup: int = 0,
        clip_norm: float | None = None,
        unit: str = "epoch",
        decay: Iterable[str] | str | None = None,
    ) -> None:
        super().__init__(eta0, alpha, power_t, learning_rate, warmup=warmup, clip_norm=clip_norm, unit=unit)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.weight_decay = weight_decay
        self.decay = decay

    def _pieces(self, select: Selector) -> Chain:
        betas = number("beta_1", self.beta_1, below=1), number("beta_2", self.beta_2, below=1)
        adam = Adam(*betas, number("epsilon", self.epsilon, positive=True))
        strength = number("weight_decay", self.weight_decay)
        names = None if self.decay is None else select(self.decay, "decay")
        return (adam, DecayWeights(strength, names)) if strength else (adam,)


_BY_NAME = {"SGD": LearningRateSGD, "Nesterov": LearningRateSGDNesterov, "Adam": LearningRateAdam}


def resolve_rate(setting: Any) -> LearningRate:
    if isinstance(setting, LearningRate):
        return setting
    if isinstance(setting, str):
        return _BY_NAME[choice("learning_rate", setting, _BY_NAME)]()
    if isinstance(setting, Real):
        return LearningRateSGD(number("learning_rate", setting))
    if callable(setting) and not isinstance(setting, type):
        return LearningRateSGD(learning_rate=setting)
    raise InputError(
        f"learning_rate must be a name, a number, a function of the epoch or a LearningRate object, not {setting!r}"
    )
