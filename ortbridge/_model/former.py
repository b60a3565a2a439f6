"""Training that was stored under version 0.1.0's choice of weights goes on under that choice."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

from ..errors import ModelError
from .protos import listed
from .source import Source
from .weights import select_weights


def former_choice(source: Source, wanted: Any) -> list[str] | None:
    """The weights that version 0.1.0 selected, if it selected others than this version does."""
    try:
        former = select_weights(source, wanted, former=True)
        return None if former == select_weights(source, wanted) else former
    except (ModelError, TypeError):  # that version cannot have trained with this setting
        return None


def warn_of_former_choice(what: str, former: Collection[str], present: Collection[str], advice: str) -> None:
    extra, lacking = sorted(set(former) - set(present)), sorted(set(present) - set(former))
    parts = [
        f"{word} {listed([*map(repr, names)], 1)}" for word, names in (("with", extra), ("without", lacking)) if names
    ]
    if parts:
        warnings.warn(
            f"{what} has the weights that ortbridge 0.1.0 chose, {' and '.join(parts)}, and training goes on "
            f"with those. {advice}",
            stacklevel=2,
        )
