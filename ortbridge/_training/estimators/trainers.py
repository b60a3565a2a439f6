"""The two public trainers. Their constructors only store, as scikit-learn requires."""

from __future__ import annotations

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..._model.source import Source
from ..objectives.losses import ElasticLearningPenalty
from ..objectives.objective import ChosenLosses, GraphWithLoss, Objective
from ..settings import public
from .estimator import Trainer


@public
@dataclass(eq=False, repr=False)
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
        batch_size: the rows of one batch, where `fit` gets arrays. The last batch of an epoch may be shorter.
        learning_rate: `"SGD"`, `"Nesterov"`, `"Adam"` or a `LearningRate*` object; a number is SGD's
            `eta0`, and a function of the epoch its schedule.
        device: `"cpu"`, `"cuda"`, `"cuda:<number>"`, `"webgpu"`, a provider list or an `OrtEpDevice`.
        warm_start: `"model"` starts each fit from the model's values, `False` from fresh random ones, and
            `True` goes on from the last fit.
        verbose: whether to show a progress bar.
        validation_every: the epochs between validations; a fraction is that share of `max_iter`.
        shuffle: whether each epoch takes the rows in a new order.
        random_state: a seed or NumPy generator for the order, fresh weights, held-out rows and Dropout.
        early_stopping: validate after every epoch, stop when that no longer improves, and keep the best weights.
        validation_fraction: the share of the rows that early stopping holds out if there is no `X_val`.
        n_iter_no_change: how many epochs in a row may fail to improve.
        tol: the least fall in the validation loss that counts as an improvement.
        callbacks: a function, or a list of them, called with the trainer after each epoch; `True` stops the fit.
        checkpoint: a path to `save` to as the fit goes.
        checkpoint_every: the epochs between those saves.
        accumulate: the batches of one step. The result is that of one batch with all their rows.
        distributed: share each batch among the processes that torchrun started; with streams, each brings its own.
        class_weight: `"balanced"`, or a dict from labels to weights.
        batch_norm: `"train"` makes BatchNormalization use each batch's statistics in a fit, and update the stored
            ones. With `"file"`, only nodes that were exported in training mode do.
        dropout: the same for Dropout, whose masks follow `random_state`.
        recompute: keep only a few values of the forward pass, and compute the rest again for the gradient.
        padding_mask: an input of ones and zeros. Masked positions are not computed, and their outputs are zero.
    """

    _PROBLEM_SETTINGS = (*Trainer._PROBLEM_SETTINGS, "learning_loss")

    _: KW_ONLY
    learning_loss: Any = "half_squared_error"
    learning_penalty: ElasticLearningPenalty | None = None
    gradients: str = "ortbridge"

    def _objective(self, source: Source) -> Objective:
        # Other trainers may share the objective, so it must not follow later changes to this one's loss objects.
        return ChosenLosses(source, copy.deepcopy(self.learning_loss))


@public
@dataclass(eq=False, repr=False)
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

    loss_output_name: str = "loss"
    _: KW_ONLY
    label_name: str = "label"
    sample_weight_name: str = "weight"
    loss_reduction: str = "sum"

    def _objective(self, source: Source) -> Objective:
        return GraphWithLoss(
            source, self.loss_output_name, self.label_name, self.sample_weight_name, self.loss_reduction
        )
