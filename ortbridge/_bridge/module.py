"""An ONNX model as a torch.nn.Module."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from onnx import ModelProto
from torch.nn.utils.parametrize import type_before_parametrizations

from .._compile.forward import Forward
from .._compile.model_function import MeanLoss, MissingInputError, ModelFunction, declared_inputs
from .._compile.padding.packing import token_inputs
from .._editing.model import Model
from .._editing.precision import astype
from .._ir.dims import describe, fresh_shape
from .._ir.types import Type, dtype_name
from .._model.protos import printable, scopes
from .._model.reading import ModelLike
from .._model.source import Source
from .._tracing.modes import EVAL, Mode
from .._tracing.user_rules import UserRules
from ..errors import InputError, ModelError
from .arguments import NamingInputs, by_input_name
from .crossing import TORCH_DTYPES, to_numpy
from .factory import as_names
from .holder import TensorHolder
from .settings import Settings
from .stored_form import FORMAT_VERSION, LATER_FIELDS, options_from_data, options_to_data, state_key
from .tensor_function import TensorFunction

_ONNX_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
_is_autocast_on = torch._C._is_any_autocast_enabled


class OnnxModule(TensorHolder):
    """An ONNX model whose weights are Parameters, and whose forward and backward passes run in ONNX Runtime.

    Call it with the model's inputs, by position or by name. It returns a tensor, or a tuple in output order.
    Inputs may be left out if they have a default, are never read, or are ones that transformers fills in.

    Args:
        model: a `ModelProto`, its bytes or its path. It is never changed.
        weights_to_train: names or glob patterns; by default all of `trainable_weights(model)`. The other
            weights are Parameters too, with `requires_grad=False`.
        outputs: the tensors to return, which may be inner ones; by default the model's outputs.
        providers: a provider list, `"cpu"`, `"cuda"`, `"cuda:1"` or a `torch.device`; by default the
            device of the tensors.
        sess_options: `onnxruntime.SessionOptions` to use in place of ortbridge's.
        batch_norm: `"train"` makes BatchNormalization use batch statistics and update its buffers under
            `.train()`. With `"file"`, only nodes that were exported in training mode do.
        dropout: the same for Dropout, whose masks follow `torch.manual_seed`.
        loss: any of the trainers' losses. A call with `labels=` then returns a dict of `"loss"`, a mean, and
            the outputs by name; with `"next_token"`, of the loss alone.
        recompute: keep only a few values, and compute the rest again in the backward pass.
        padding_mask: names an input of ones and zeros. Masked positions are then not computed, and their outputs
            are zero. A model whose other positions depend on them is refused.
    """

    def __init__(
        self,
        model: ModelLike,
        weights_to_train: Iterable[str] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        providers: Any = None,
        sess_options: Any = None,
        batch_norm: str = "file",
        dropout: str = "file",
        loss: Any = None,
        recompute: bool = False,
        padding_mask: str | None = None,
    ) -> None:
        super().__init__()
        self._training_mode, self._rules = Mode.for_training(batch_norm, dropout), UserRules()
        self._settings = Settings(providers, sess_options=sess_options)
        self._settings.check()
        self._hold_weights(Source.load(model), weights_to_train)
        self._output_names = as_names(outputs, self._source.output_names)
        self._loss_setting, self._recomputes, self._padding_mask = loss, bool(recompute), padding_mask
        self._cast_dtype: torch.dtype | None = None  # what `.float()` and its like last asked for
        self._has_warned = False
        if padding_mask is not None:
            token_inputs(self._source, padding_mask)
        if loss is not None:
            self._chosen_losses(self._source)
        held = enumerate(map(self._held, self._keys.values()), len(self._source.inputs))
        self._function().model.differentiate([position for position, tensor in held if tensor.requires_grad])

    @property
    def input_names(self) -> list[str]:
        """The inputs, in the order of positional arguments."""
        return list(self._source.inputs)

    @property
    def output_names(self) -> list[str]:
        """The outputs, in the order they are returned."""
        return list(self._output_names)

    @cached_property
    def _has_modes(self) -> bool:
        nodes = (node for scope in scopes(self._source.proto) for node in scope.node)
        return any(node.op_type in ("BatchNormalization", "Dropout") for node in nodes)

    @cached_property
    def _input_names(self) -> tuple[str, ...]:
        return tuple(self._source.inputs)

    @cached_property
    def _defaulted(self) -> tuple[str, ...]:
        return tuple(name for name in declared_inputs(self._source) if name not in self._source.inputs)

    @cached_property
    def _argument_names(self) -> tuple[str, ...]:
        settings = [name for name in self._defaulted if name not in self._keys]
        return (*self._input_names, *settings, *["labels"] * (self._loss_setting is not None))

    def _chosen_losses(self, source: Source) -> Any:
        from .._training.objectives.objective import ChosenLosses  # which imports scikit-learn

        if "labels" in declared_inputs(source) or "loss" in self._output_names:
            raise InputError("loss= adds the input 'labels' and the output 'loss', but the model has its own")
        is_chosen = len(self._output_names) == 1 and self._output_names != source.output_names
        is_named = isinstance(self._loss_setting, Mapping)
        return ChosenLosses(
            source, {self._output_names[0]: self._loss_setting} if is_chosen and not is_named else self._loss_setting
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.float()`, `.to()` and their like all come here, also when called on a parent."""
        super()._apply(fn, recurse)
        narrow, wide = (fn(torch.empty(0, dtype=dtype)).dtype for dtype in (torch.float16, torch.float64))
        if narrow == wide != self._cast_dtype:
            self._cast_dtype, self._functions = wide, {}
        return self

    def _like_the_others(self, tensor: torch.Tensor) -> torch.Tensor:
        return super()._like_the_others(tensor.to(self._cast_dtype) if self._is_converted() else tensor)

    def _is_converted(self) -> bool:
        """Whether the held tensors are no longer of the model's types. Otherwise it computes as it was written."""
        types = self._source.stored
        return self._cast_dtype is not None and any(
            self._held(key).dtype != TORCH_DTYPES[types[name].type.dtype] for name, key in self._keys.items()
        )

    def _function(
        self, names: tuple[str, ...] | None = None, labels: tuple[Any, ...] = (), in_dtype: bool = False
    ) -> TensorFunction:
        """For a call with these inputs and these (name, dtype, rank) of labels."""
        mode = Mode() if not self._has_modes else self._training_mode if self.training else EVAL
        key = (mode, self._input_names if names is None else names, labels, in_dtype)
        if key not in self._functions:
            self._functions[key] = self._new_function(*key)
        return self._functions[key]

    def _new_function(self, mode: Mode, names: Sequence[str], labels: Sequence[Any], in_dtype: bool) -> TensorFunction:
        source, outputs, loss = self._source, self._output_names, None
        if self._cast_dtype is not None and (in_dtype or self._is_converted()):
            source = astype(source, _ONNX_DTYPES[self._cast_dtype], held=self._keys)
        if labels:
            chosen = self._chosen_losses(source)
            types = {name: Type(_ONNX_DTYPES[dtype], fresh_shape(rank)) for name, dtype, rank in labels}
            loss, outputs = MeanLoss(types, chosen.mean, chosen.opsets), [] if chosen.hides_outputs else outputs
        forward = Forward(source, mode, self._rules, self._padding_mask)
        stored = [name for name in self._keys if name not in names]
        try:
            model = ModelFunction(forward, names, stored, outputs, loss=loss, transposed=self._transposed - {*names})
        except MissingInputError as error:
            raise InputError(f"missing input(s) {error.names}; the model takes {self.input_names}") from None
        return TensorFunction(type(self).__name__, model, self._settings, self._recomputes)

    @NamingInputs
    def forward(self, /, *inputs: torch.Tensor, labels: Any = None, **inputs_by_name: torch.Tensor) -> Any:
        """Run the model. `labels` is for a module with a `loss`: a tensor, or a dict by output name."""
        if torch.compiler.is_compiling():
            if torch.onnx.is_in_onnx_export():
                raise InputError("torch.onnx.export cannot see into an OnnxModule; use ortbridge.export_onnx")
            return torch.compiler.disable(self._run)(inputs, inputs_by_name, labels)
        return self._run(inputs, inputs_by_name, labels)

    def _run(self, inputs: Sequence[Any], by_name: dict[str, Any], labels: Any) -> Any:
        names, keys, parameters = self._input_names, self._keys, self._parameters
        if labels is not None and self._loss_setting is None:
            if "labels" not in self._argument_names:
                raise InputError("got labels, but the module has no loss; make it with loss=")
            by_name["labels"], labels = labels, None
        if by_name or len(inputs) != len(names) or any([x is None for x in inputs]):  # noqa: C419 (a list is faster)
            given = by_input_name(names, self._defaulted, inputs, by_name)
            names, inputs = tuple(given), list(given.values())
            keys = keys if keys.keys().isdisjoint(given) else {n: key for n, key in keys.items() if n not in given}
        targets = {} if labels is None else self._targets(labels)
        # Without weights to go by, the inputs tell whether `.double()` and its like were meant for this module.
        in_dtype = (
            not keys
            and self._cast_dtype is not None
            and any(getattr(x, "dtype", 0) == self._cast_dtype for x in inputs)
        )
        function = self._function(names, tuple([(name, y.dtype, y.ndim) for name, y in targets.items()]), in_dtype)
        model = function.model
        if _is_autocast_on():
            inputs = list(map(_cast_float, inputs, model.types))
        held: list[Any] = [parameters[key] if key in parameters else self._held(key) for key in keys.values()]
        if not self._has_warned and torch.is_grad_enabled() and function.has_half_weights:
            self._warn_of_half_precision(held)
        if model.statistics:
            # The call saves its inputs, and the buffers are about to change.
            updated = {statistic.name for statistic in model.statistics}
            held = [t.clone() if name in updated else t for name, t in zip(keys, held, strict=True)]
        results, count = function([*inputs, *targets.values(), *held]), len(model.output_names) + bool(targets)
        if model.statistics:
            with torch.no_grad():
                for (name, _, momentum), statistic in zip(model.statistics, results[count:], strict=True):
                    self._held(keys[name]).lerp_(statistic, 1 - momentum)
        if targets:
            return dict(zip(["loss", *model.output_names], results, strict=False))
        return results[0] if count == 1 else results[:count]

    def _targets(self, labels: Any) -> dict[str, torch.Tensor]:
        outputs = list(self._loss_setting) if isinstance(self._loss_setting, Mapping) else []
        if len(outputs) > 1 or (outputs and isinstance(labels, Mapping)):
            if not isinstance(labels, Mapping) or set(labels) != set(outputs):
                raise InputError(f"labels must be a dict with a tensor for each of {outputs}")
            targets = {f"labels[{name}]": labels[name] for name in outputs}
        else:
            targets = {"labels": labels}
        for name, target in targets.items():
            if not isinstance(target, torch.Tensor) or target.dtype not in _ONNX_DTYPES:
                raise InputError(f"{name} must be a torch.Tensor of real numbers, not {type(target).__name__}")
        return targets

    def _warn_of_half_precision(self, held: Sequence[torch.Tensor]) -> None:
        if any(tensor.requires_grad and tensor.dtype == torch.float16 for tensor in held):
            self._has_warned = True
            warnings.warn(
                "training float16 Parameters loses small updates, and Adam turns them into NaN; call .float() on "
                "the module, which is still saved in the file's own type",
                stacklevel=2,
            )

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """Set `recompute`, as transformers asks a model to. Its options have no meaning here."""
        self._recomputes, self._functions = True, {}

    def gradient_checkpointing_disable(self) -> None:
        """Unset `recompute`."""
        self._recomputes, self._functions = False, {}

    activation_checkpointing_enable = gradient_checkpointing_enable  # the name in transformers 5

    def _arrays(self) -> dict[str, Any]:
        return {name: to_numpy(value) for name, value in self._values().items()}

    def to_model(self) -> Model:
        """The original model with the current values, in its own types."""
        return Model(self._source.updated(self._arrays()))

    def to_onnx(self, path: str | os.PathLike[str] | None = None) -> ModelProto:
        """The original model with the current values, also saved to `path` if one is given.

        Saving is atomic. The weights go to a side file if the source had one or the model passes 2 GB.
        """
        values = self._arrays()
        if path is not None:
            self._source.save(path, values)
        return self._source.with_values(values)

    def extra_repr(self) -> str:
        def listed(names: Iterable[str], types: Iterable[Type]) -> str:
            pairs = zip(names, types, strict=False)
            return ", ".join(f"{printable(name)}: {dtype_name(t.dtype)}{describe(t.shape)}" for name, t in pairs)

        weights = self.weights.values()
        total, trained = sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)
        model = self._function().model
        return (
            f"inputs: {listed(model.inputs, model.inputs.values())}\n"
            f"outputs: {listed(self._output_names, (value.type for value in model.graph.outputs))}\n"
            f"parameters: {total:,} in {len(weights)} tensors, {trained:,} trainable; buffers: {len(self._buffers)}"
        )

    def __getstate__(self) -> dict[str, Any]:
        providers = self._settings.providers
        own = {
            "version": FORMAT_VERSION,
            "model": self._source.to_data(),
            "outputs": self._output_names,
            "held": list(self._keys),
            "optional": self._optional,
            "providers": str(providers) if isinstance(providers, torch.device) else providers,
            "sess_options": options_to_data(self._settings.sess_options),
            **self._training_mode._asdict(),
            "loss": self._loss_setting,
            "recompute": self._recomputes,
            "padding_mask": self._padding_mask,
            "transposed": sorted(self._transposed),
            "dtype": None if self._cast_dtype is None else _ONNX_DTYPES.get(self._cast_dtype),
        }
        return {k: v for k, v in super().__getstate__().items() if k not in _REBUILT} | {"ortbridge": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = LATER_FIELDS | state["ortbridge"]
        if own["version"] > FORMAT_VERSION:
            raise ModelError(
                f"this module was saved in format {own['version']} by a newer ortbridge; upgrade to load it"
            )
        super().__setstate__({key: value for key, value in state.items() if key != "ortbridge"})
        self._source = Source.from_data(own["model"])
        self._output_names, self._optional = list(own["outputs"]), list(own["optional"])
        self._keys = {name: state_key(name) for name in own["held"]}
        self._settings = Settings(own["providers"], sess_options=options_from_data(own["sess_options"]))
        self._training_mode = Mode(own["batch_norm"], own["dropout"])
        self._functions, self._rules, self._transposed = {}, UserRules(), frozenset(own["transposed"])
        self._recomputes, self._padding_mask = own["recompute"], own["padding_mask"]
        self._loss_setting, self._cast_dtype, self._has_warned = own["loss"], TORCH_DTYPES.get(own["dtype"]), False

    def __deepcopy__(self, memo: dict[int, Any]) -> OnnxModule:
        """Shares the session options, parts of which (custom operators) cannot be read back and pickled."""
        clone = memo[id(self)] = type(self).__new__(type(self))
        # torch disables `__getstate__` in the class that it gives a module with parametrizations.
        plain: Any = type_before_parametrizations(self)
        clone.__setstate__(copy.deepcopy(plain.__getstate__(self), memo))
        clone._settings, clone._rules = self._settings, copy.copy(self._rules)
        return clone


OnnxModule.__module__ = "ortbridge"  # the name that pickles record

_REBUILT = frozenset(
    """_source _output_names _optional _keys _settings _training_mode _functions _has_modes _rules _transposed
    _loss_setting _padding_mask _cast_dtype _has_warned _input_names _defaulted _argument_names
    _recomputes""".split()  # noqa: SIM905
)


def _cast_float(tensor: Any, type_: Type) -> Any:
    dtype = TORCH_DTYPES[type_.dtype]
    is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    return tensor.to(dtype) if is_float and dtype.is_floating_point else tensor
