"""Pickled profilers name this class here."""

from .._ir.graph import Origin as Origin
