"""Loss curves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import InputError
from ..profiling._charts import plain
from ..profiling._optional import require


def plot_losses(trainers: Any, ax: Any = None) -> Any:
    """Draw the loss of each epoch and return the axes. Validation losses are dashed.

    `trainers` is a fitted trainer, a scikit-learn estimator with a `loss_curve_`, or a list of losses; or a
    dictionary of those by label.
    """
    labelled = trainers if isinstance(trainers, Mapping) else {"": trainers}
    curves = {str(name): _training_losses(trainer) for name, trainer in labelled.items()}
    if ax is None:
        _, ax = require("matplotlib.pyplot").subplots(layout="constrained")
    lines, labels = [], []
    for (name, losses), trainer in zip(curves.items(), labelled.values(), strict=True):
        lines += ax.plot(np.arange(1, len(losses) + 1), losses, marker="." if len(losses) < 2 else "")
        labels.append(name or "training")
        if len(validation := getattr(trainer, "validation_losses_", ())):
            style = {"color": lines[-1].get_color(), "linestyle": "--", "marker": "o", "markersize": 3}
            lines += ax.plot(trainer._fitted().validation_epochs, validation, **style)
            labels.append(f"{name}, validation" if name else "validation")
    drawn = np.concatenate([[], *(line.get_ydata() for line in lines)])
    is_wide = drawn.size and drawn.min() > 0 and drawn.max() > 20 * drawn.min()
    ax.set(xlabel="epoch", ylabel="loss", yscale="log" if is_wide else "linear")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(lines, list(map(plain, labels)), frameon=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _training_losses(trainer: Any) -> np.ndarray:
    losses = getattr(trainer, "train_losses_", getattr(trainer, "loss_curve_", trainer))
    try:
        return np.fromiter(losses, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected a fitted trainer or a list of losses, but got {type(trainer).__name__}") from error
