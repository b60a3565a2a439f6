"""Sharing built steps among fits, clones and trainers that have the same model and settings."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto
from sklearn.base import BaseEstimator

from ..._ir.traits import RANDOM
from ..._model.reading import LoadedModel
from ..._model.source import Source
from ..._runtime.target import Target
from ..._tracing.user_rules import UserRules
from .problem import Problem, operators_in

_LARGEST_KEPT_MODEL_BYTES = 2**20

# A problem lives as long as a trainer or one of its clones holds it. Only a few small ones outlive them.
_alive: weakref.WeakValueDictionary[Hashable, Problem] = weakref.WeakValueDictionary()
_small: deque[Problem] = deque(maxlen=4)


def shared_problem(
    model: Any, settings: Hashable, target: Target, rules: UserRules, make: Callable[[Source], Problem]
) -> Problem:
    """`settings` is a `snapshot` of all else that `make` reads."""
    content = _small_content(model)  # which, if it is known, need not be parsed and checked again
    source = Source.load(model) if content is None else None
    digest = _digest([content]) if source is None else _digest_of(source)
    where = snapshot([getattr(target, item.name) for item in fields(target)])
    key = (digest, settings, where, tuple(rules.current.items()), os.getpid())
    problem = _alive.get(key)
    if problem is None:
        problem = make(source or Source.load(model))
        # The runtime seeds its random operators once for each session, so a fit repeats only in a new one.
        if not RANDOM & operators_in(problem.source):
            _alive[key] = problem
    return problem


def keep(problem: Problem, relatives: deque[Problem] | None) -> None:
    """After a fit, hold its problem for the trainer's clones; and for any trainer, if it is small."""
    source = problem.source
    is_small = problem.built.are_small
    is_small = (
        is_small and source.proto.ByteSize() + sum(a.nbytes for _, a in source.bulk()) <= _LARGEST_KEPT_MODEL_BYTES
    )
    if relatives is not None and problem not in list(relatives):
        relatives.append(problem)
    kept = [other for other in list(_small) if other is not problem] + [problem] * is_small
    _small.clear()
    _small.extend(kept)


def _small_content(model: Any) -> bytes | None:
    """The bytes of a small model that holds all its data."""
    content = model if isinstance(model, bytes) else None
    if isinstance(model, str | os.PathLike) and os.path.isfile(model):
        with suppress(OSError):  # loading it will give the reason
            content = Path(model).read_bytes() if os.path.getsize(model) <= _LARGEST_KEPT_MODEL_BYTES else None
    return None if content is None or b"location" in content else content  # the key that names a side file


def _digest_of(source: Source) -> bytes:
    arrays = (np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for _, array in source.bulk())
    return _digest([source.proto.SerializeToString(), bytes([source.has_side_file]), *arrays])


def _digest(parts: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def snapshot(setting: Any) -> Any:
    """A value that stays equal only as long as the setting is not changed, in place or otherwise."""
    if isinstance(setting, str | bytes | None):
        return setting
    if isinstance(setting, BaseEstimator):
        return type(setting), snapshot(setting.get_params(deep=False))
    if isinstance(setting, ModelProto | LoadedModel | os.PathLike):
        return _digest_of(Source.load(setting))
    if isinstance(setting, Mapping):
        return dict, tuple([(key, snapshot(value)) for key, value in setting.items()])
    if isinstance(setting, np.ndarray):
        return snapshot(setting.tolist())
    if isinstance(setting, Iterable) and not isinstance(setting, Iterator):
        return type(setting), tuple(map(snapshot, setting))
    return type(setting), setting if isinstance(setting, Hashable) else object()
