"""The `LearningRate*` classes: each is a schedule for the rate and an update rule."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from sklearn.base import BaseEstimator

from ..errors import InputError
from .settings import choice, number, public, whole
from .updates import Adam, Chain, ClipByGlobalNorm, DecayWeights, Descend, Momentum

Schedule = Callable[[int], float]


class LearningRate(BaseEstimator):
    """Being an estimator lets a search set `learning_rate__eta0`."""

    eta0: float
    alpha: float
    power_t: float
    learning_rate: str | Schedule
    warmup: int
    clip_norm: float | None

    def _pieces(self) -> Chain:
        raise NotImplementedError

    def _chain(self) -> Chain:
        if self.clip_norm is None:
            return self._pieces()
        return (ClipByGlobalNorm(number("clip_norm", self.clip_norm, positive=True)), *self._pieces())

    def _schedule(self, max_iter: int) -> Schedule:
        warmup = whole("warmup", self.warmup, least=0)
        after = self._schedule_after_warmup(max(max_iter - warmup, 1))
        if not warmup:
            return after
        return lambda epoch: after(epoch - warmup) if epoch >= warmup else after(0) * (epoch + 1) / (warmup + 1)

    def _schedule_after_warmup(self, epochs: int) -> Schedule:
        if callable(own := self.learning_rate):
            return lambda epoch: number(f"the rate that the schedule gives for epoch {epoch}", own(epoch))
        kind = choice("learning_rate", own, ("constant", "invscaling", "optimal", "cosine"))
        eta0 = number("eta0", self.eta0)
        if kind == "invscaling":
            power = number("power_t", self.power_t)
            return lambda epoch: eta0 / (epoch + 1) ** power
        if kind == "optimal":
            alpha = number("alpha", self.alpha, positive=True)
            t0 = 2 * (1 + alpha**0.25) / alpha
            return lambda epoch: eta0 * t0 / (t0 + epoch)
        if kind == "cosine":
            return lambda epoch: eta0 * (1 + math.cos(math.pi * epoch / epochs)) / 2
        return lambda epoch: eta0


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
    """

    def __init__(
        self,
        eta0: float = 0.01,
        alpha: float = 1e-4,
        power_t: float = 0.25,
        learning_rate: str | Schedule = "invscaling",
        *,
        warmup: int = 0,
        clip_norm: float | None = None,
    ) -> None:
        self.eta0 = eta0
        self.alpha = alpha
        self.power_t = power_t
        self.learning_rate = learning_rate
        self.warmup = warmup
        self.clip_norm = clip_norm

    def _pieces(self) -> Chain:
        return (Descend(),)


@public
class LearningRateSGDNesterov(LearningRate):
    """Gradient descent with scikit-learn's momentum update. The other arguments are `LearningRateSGD`'s.

    Args:
        momentum: the share of the velocity that each step keeps.
        nesterov: whether to use Nesterov's look-ahead.
    """

    def __init__(
        self,
        eta0: float = 0.01,
        alpha: float = 1e-4,
        power_t: float = 0.25,
        learning_rate: str | Schedule = "invscaling",
        momentum: float = 0.9,
        nesterov: bool = True,
        *,
        warmup: int = 0,
        clip_norm: float | None = None,
    ) -> None:
        self.eta0 = eta0
        self.alpha = alpha
        self.power_t = power_t
        self.learning_rate = learning_rate
        self.momentum = momentum
        self.nesterov = nesterov
        self.warmup = warmup
        self.clip_norm = clip_norm

    def _pieces(self) -> Chain:
        momentum = number("momentum", self.momentum, below=1)
        nesterov = bool(choice("nesterov", self.nesterov, (True, False)))
        return (Descend(), Momentum(momentum, nesterov)) if momentum else (Descend(),)


@public
class LearningRateAdam(LearningRate):
    """torch's `AdamW`, which is Adam when `weight_decay` is 0. The schedules are `LearningRateSGD`'s."""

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
    ) -> None:
        self.eta0 = eta0
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.weight_decay = weight_decay
        self.learning_rate = learning_rate
        self.alpha = alpha
        self.power_t = power_t
        self.warmup = warmup
        self.clip_norm = clip_norm

    def _pieces(self) -> Chain:
        betas = number("beta_1", self.beta_1, below=1), number("beta_2", self.beta_2, below=1)
        adam = Adam(*betas, number("epsilon", self.epsilon, positive=True))
        decay = number("weight_decay", self.weight_decay)
        return (adam, DecayWeights(decay)) if decay else (adam,)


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
