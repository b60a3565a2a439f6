"""The two public trainers. Their constructors only store, as scikit-learn requires."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from .._graph.reading import Model
from .._graph.source import Source
from .estimator import Trainer
from .losses import ElasticLearningPenalty
from .objectives import ChosenLosses, GraphWithLoss, Objective
from .settings import public


@public
class OrtGradientForwardBackwardOptimizer(Trainer):
    """Trains a plain ONNX model against a loss, as a scikit-learn estimator.

    Each step descends (Σ s·loss + penalty) / Σ s over one batch, where s are the sample weights.

    Args:
        model_onnx: a `ModelProto`, its bytes or its path. It is never changed.
        weights_to_train: names or glob patterns; by default `trainable_weights(model_onnx)`.
        learning_loss: a loss's name, a loss object, or an ONNX model from (prediction, target) to the loss
            of each row; a `(loss, factor)` pair; a list of these, which are added; or a dict that gives
            such a value for each output, by name.
        learning_penalty: an `ElasticLearningPenalty`.
        gradients: `"onnxruntime"` takes the gradient graph from onnxruntime-training.
        max_iter: the number of epochs of one `fit`.
        batch_size: the rows of one step. The last batch of an epoch may be shorter.
        learning_rate: `"SGD"`, `"Nesterov"`, `"Adam"` or a `LearningRate*` object; a number is SGD's
            `eta0`, and a function of the epoch its schedule.
        device: `"cpu"`, `"cuda"` or `"cuda:<number>"`.
        warm_start: `"model"` starts each fit from the model's values, `False` from fresh random ones, and
            `True` goes on from the last fit.
        verbose: whether to show a progress bar.
        validation_every: the epochs between validations; a fraction is that share of `max_iter`.
        shuffle: whether each epoch takes the rows in a new order.
        random_state: a seed or NumPy generator for the order, fresh weights and held-out rows.
        early_stopping: validate after every epoch, stop when that no longer improves, and keep the best weights.
        validation_fraction: the share of the rows that early stopping holds out if there is no `X_val`.
        n_iter_no_change: how many epochs in a row may fail to improve.
        tol: the least fall in the validation loss that counts as an improvement.
        callbacks: a function, or a list of them, called with the trainer after each epoch; `True` stops the fit.
        checkpoint: a path to `save` to as the fit goes.
        checkpoint_every: the epochs between those saves.
    """

    _PROBLEM_SETTINGS = (*Trainer._PROBLEM_SETTINGS, "learning_loss")

    def __init__(
        self,
        model_onnx: Model,
        weights_to_train: Iterable[str] | str | None = None,
        *,
        learning_loss: Any = "half_squared_error",
        learning_penalty: ElasticLearningPenalty | None = None,
        gradients: str = "ortbridge",
        max_iter: int = 100,
        batch_size: int = 10,
        learning_rate: Any = "SGD",
        device: Any = "cpu",
        warm_start: bool | str = "model",
        verbose: int = 0,
        validation_every: float = 0.1,
        shuffle: bool = True,
        random_state: Any = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
        callbacks: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1,
    ) -> None:
        self.model_onnx = model_onnx
        self.weights_to_train = weights_to_train
        self.learning_loss = learning_loss
        self.learning_penalty = learning_penalty
        self.gradients = gradients
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.device = device
        self.warm_start = warm_start
        self.verbose = verbose
        self.validation_every = validation_every
        self.shuffle = shuffle
        self.random_state = random_state
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.callbacks = callbacks
        self.checkpoint = checkpoint
        self.checkpoint_every = checkpoint_every

    def _objective(self, source: Source) -> Objective:
        return ChosenLosses(source, self.learning_loss)


@public
class OrtGradientOptimizer(Trainer):
    """Trains an ONNX model that ends in its loss: one from `add_loss_output`, or the user's own.

    The arguments that are not listed here are those of `OrtGradientForwardBackwardOptimizer`. A model from
    `add_loss_output` records the names of its label and weight inputs, so they need not be repeated.

    Args:
        loss_output_name: the output that holds the loss of a batch.
        label_name: the input that takes `y`.
        sample_weight_name: the input that takes the sample weights, if the model has one.
        loss_reduction: whether that loss is the `"sum"` or the `"mean"` over the rows.
    """

    _PROBLEM_SETTINGS = (
        *Trainer._PROBLEM_SETTINGS,
        "loss_output_name",
        "label_name",
        "sample_weight_name",
        "loss_reduction",
    )

    def __init__(
        self,
        model_onnx: Model,
        weights_to_train: Iterable[str] | str | None = None,
        loss_output_name: str = "loss",
        *,
        label_name: str = "label",
        sample_weight_name: str = "weight",
        loss_reduction: str = "sum",
        max_iter: int = 100,
        batch_size: int = 10,
        learning_rate: Any = "SGD",
        device: Any = "cpu",
        warm_start: bool | str = "model",
        verbose: int = 0,
        validation_every: float = 0.1,
        shuffle: bool = True,
        random_state: Any = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
        callbacks: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1,
    ) -> None:
        self.model_onnx = model_onnx
        self.weights_to_train = weights_to_train
        self.loss_output_name = loss_output_name
        self.label_name = label_name
        self.sample_weight_name = sample_weight_name
        self.loss_reduction = loss_reduction
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.device = device
        self.warm_start = warm_start
        self.verbose = verbose
        self.validation_every = validation_every
        self.shuffle = shuffle
        self.random_state = random_state
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.callbacks = callbacks
        self.checkpoint = checkpoint
        self.checkpoint_every = checkpoint_every

    def _objective(self, source: Source) -> Objective:
        return GraphWithLoss(
            source, self.loss_output_name, self.label_name, self.sample_weight_name, self.loss_reduction
        )
