"""Differentiation of graphs."""

from . import rules  # noqa: F401 (they register themselves)
