"""The trainers: losses, update rules, the fused step and the estimators around it."""

from .loss_output import add_loss_output
from .losses import (
    AbsoluteLearningLoss,
    ElasticLearningLoss,
    ElasticLearningPenalty,
    HuberLearningLoss,
    NegLogLearningLoss,
    SquareLearningLoss,
)
from .rates import LearningRateAdam, LearningRateSGD, LearningRateSGDNesterov
from .trainers import OrtGradientForwardBackwardOptimizer, OrtGradientOptimizer

__all__ = [
    "AbsoluteLearningLoss",
    "ElasticLearningLoss",
    "ElasticLearningPenalty",
    "HuberLearningLoss",
    "LearningRateAdam",
    "LearningRateSGD",
    "LearningRateSGDNesterov",
    "NegLogLearningLoss",
    "OrtGradientForwardBackwardOptimizer",
    "OrtGradientOptimizer",
    "SquareLearningLoss",
    "add_loss_output",
]
