"""Trainers that were stored in format version 1, which does not say which weights were being trained."""

from __future__ import annotations

from ..._model.former import former_choice, warn_of_former_choice
from ..._model.weights import select_weights
from ..objectives.losses import ElasticLearningPenalty
from .predictor import Predictor


def keep_former_weights(trainer: Predictor) -> None:
    """Spell out, in a fitted trainer's settings, the weights that those settings used to select."""
    if trainer._learned is None:
        return
    source = trainer._learned.source
    if (former := former_choice(source, trainer.weights_to_train)) is not None:
        present = select_weights(source, trainer.weights_to_train)
        warn_of_former_choice("this trainer", former, present, "They are now its weights_to_train.")
        trainer.weights_to_train = former
    penalty = getattr(trainer, "learning_penalty", None)
    if isinstance(penalty, ElasticLearningPenalty) and penalty.weights is not None:
        penalty.weights = former_choice(source, penalty.weights) or penalty.weights
