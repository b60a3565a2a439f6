"""A trainer as a checkpoint, and as a pickle."""

from __future__ import annotations

import os
from numbers import Real
from pathlib import Path
from typing import Any, Self

from google.protobuf.message import DecodeError
from onnx import ModelProto

from ..._model.saving import check_output
from ..._model.source import Source
from ..._runtime.target import plain_choice
from ...errors import InputError, ModelError
from ..checkpoint import VERSION, read_checkpoint, require_version, write_checkpoint
from ..settings import PUBLIC_CLASSES
from .migration import keep_former_weights
from .predictor import Learned, Predictor
from .problem import check_weights
from .progress import Progress


class Storable(Predictor):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, settings, weights, optimiser state, random state and history to one file.

        The file is replaced only once it is complete. Functions (callbacks, a schedule) are not saved.
        """
        check_output(path, self.model_onnx)
        learned = self._learned
        settings = self.get_params(deep=False)
        del settings["model_onnx"], settings["callbacks"], settings["checkpoint"]
        settings["device"] = plain_choice(self.device)
        if not isinstance(self.random_state, Real):
            settings["random_state"] = None  # the seed that was drawn from it is part of the progress
        content = {
            "class": next(cls.__name__ for cls in type(self).__mro__ if cls in PUBLIC_CLASSES.values()),
            "settings": settings,
            "model": (Source.load(self.model_onnx) if learned is None else learned.source).to_data(),
            "progress": None if learned is None else learned.progress.to_data(),
            "keeps_saving": self.checkpoint is not None and Path(self.checkpoint) == Path(path),
        }
        write_checkpoint(path, content)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """The trainer in a checkpoint, with `settings` in place of the saved ones.

        If the file was the trainer's `checkpoint`, the loaded trainer goes on saving to `path`.
        """
        content = read_checkpoint(path)
        try:
            if not issubclass(cls, PUBLIC_CLASSES[content["class"]]):
                raise ModelError(f"the checkpoint holds an {content['class']}; use that class's load")
            source = Source.from_data(content["model"])
            saved = content["settings"] | {"checkpoint": path if content["keeps_saving"] else None}
            trainer = cls(source.with_values({}), **saved)
            if content["progress"] is not None:
                source = Source.load(trainer.model_onnx)  # which checks it as it would any model
                trainer._learned = Learned(trainer.model_onnx, source, Progress(**content["progress"]), None)
                check_weights(source, trainer._learned.progress.weights)
        except (AttributeError, DecodeError, InputError, LookupError, TypeError) as error:
            raise ModelError(f"the checkpoint {os.fspath(path)!r} is damaged: {error!r}") from error
        trainer.set_params(**settings)
        if content["version"] == 1 and "weights_to_train" not in settings:
            keep_former_weights(trainer)
        return trainer

    def __getstate__(self) -> dict[str, Any]:
        attributes = {k: v for k, v in vars(self).items() if k not in ("_learned", "_relatives", "_sessions")}
        state = {"version": VERSION, "attributes": attributes}
        if (learned := self._learned) is not None:
            is_in_settings = learned.model is self.model_onnx and isinstance(learned.model, ModelProto | bytes)
            state["model"] = None if is_in_settings else learned.source.to_data()
            state["model_is_current"] = learned.model is self.model_onnx
            state["progress"] = learned.progress.to_data()
            state["elapsed_time"] = learned.elapsed_time
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state.get("version"), "the pickled trainer")
        public: Any = next(cls for cls in type(self).__mro__ if cls in PUBLIC_CLASSES.values())
        self.__dict__.update(vars(public(None)) | state["attributes"])  # an older pickle lacks the newer settings
        if "progress" in state:
            source = Source.load(self.model_onnx) if state["model"] is None else Source.from_data(state["model"])
            model = self.model_onnx if state["model_is_current"] else None
            self._learned = Learned(model, source, Progress(**state["progress"]), None, None, state["elapsed_time"])
        if state["version"] == 1:
            keep_former_weights(self)
