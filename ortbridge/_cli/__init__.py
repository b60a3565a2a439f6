"""The `ortbridge` command. A command's module is imported only to run it, so that `--help` answers at once."""

from __future__ import annotations

import importlib
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence

from ..errors import OrtBridgeError, ProviderError, UnsupportedOperatorError
from .arguments import UsageError, parser
from .outcome import Status

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    wants_traceback = False
    try:
        args = parser().parse_args(argv)
        wants_traceback = args.traceback
        with warnings.catch_warnings(record=True) as caught:
            outcome = importlib.import_module(f".{args.command}", __name__).run(args)
        for warning in caught:
            _complain("warning", str(warning.message))
        print(json.dumps(outcome.data, indent=2) if args.json else outcome.text, flush=True)
        return outcome.status
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.FAILED
    except Exception as error:
        if wants_traceback:
            raise
        _complain("error", _message(error))
        return _status(error)


def _message(error: Exception) -> str:
    if isinstance(error, OrtBridgeError | UsageError):
        return str(error)
    if isinstance(error, OSError) and error.filename is not None:
        return f"cannot write {error.filename!r}: {error.strerror}"
    return f"{type(error).__name__}: {error} (--traceback shows where)"


def _status(error: Exception) -> Status:
    if isinstance(error, UsageError):
        return Status.USAGE
    if isinstance(error, UnsupportedOperatorError):
        return Status.NOT_DIFFERENTIABLE
    return Status.INSTALLATION if isinstance(error, ImportError | ProviderError) else Status.FAILED


def _complain(kind: str, message: str) -> None:
    line = "; ".join(part.strip() for part in message.split("\n") if part.strip()).replace(":;", ":")
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    print(f"ortbridge: {kind}: {shown}", file=sys.stderr)
