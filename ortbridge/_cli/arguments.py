"""The command line's grammar."""

from __future__ import annotations

import argparse
import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..errors import InputError

_EXIT_CODES = """exit codes:
  0  done
  1  the model, its inputs or a file is at fault
  2  the arguments are wrong
  3  the model cannot be differentiated
  4  a package or device is missing, or the installation is mixed"""


class UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _at_least(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number, at least {least}, but got {text!r}")
        return int(text)

    return convert


def _dimension(text: str) -> tuple[str, int | tuple[int, ...]]:
    name, _, value = text.rpartition("=")
    sizes = value.removesuffix(",").split(",")
    if not name or not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE or INPUT=SIZE,SIZE,..., but got {text!r}")
    return name, tuple(map(int, sizes)) if "," in value else int(value)


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="ortbridge",
        description="Inspect, differentiate and profile ONNX models.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    root.add_argument("--version", action="version", version=f"ortbridge {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> Callable[..., argparse.Action]:
        sub = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name != "env":
            sub.add_argument("model", metavar="MODEL", help="an .onnx file")
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument("--traceback", action="store_true", help="show where an error came from")
        return sub.add_argument

    add = command("inspect", "list a model's inputs and weights, and say whether it can be differentiated")
    add("--all", action="store_true", help="list every tensor, however many there are")
    add("--device", help="also say which nodes would run where: webgpu, cuda, cuda:N or a provider name")

    add = command("grad", "write a model that also computes gradients")
    add("-o", "--output", required=True, metavar="OUT", help="the .onnx file to write")
    names = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("--wrt", **names, help="inputs, weights or inner tensors; '*' is every weight (default: the float inputs)")
    add("--of", **names, help="the tensors to differentiate (default: the float outputs)")
    add("--forward", action="store_true", help="forward mode: take tangents of --wrt, and give those of --of")
    add("--jacobian", action="store_true", help="give whole Jacobians")
    add("--hessian", action="store_true", help="give whole Hessians")
    add("--per-row", action="store_true", help="with --jacobian or --hessian: one for each row of the batch")

    add = command("profile", "time a model's nodes on made-up inputs")
    add("--backward", action="store_true", help="time the weights' gradients too")
    add("--repeat", type=_at_least(1), default=10, metavar="N", help="runs to record (default: 10)")
    add("--warmup", type=_at_least(0), default=1, metavar="N", help="runs before those (default: 1)")
    add(
        "--dim",
        type=_dimension,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="set a dynamic dimension: batch=8, INPUT:0=8, or a whole shape as INPUT=8,3; may be repeated",
    )
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--by", choices=("node", "op_type", "kernel"), default="node", help="what a row stands for (default: node)")
    add("--limit", type=_at_least(0), default=15, metavar="N", help="rows to print (default: 15)")
    add("--trace", metavar="FILE", help="write a trace for Perfetto or chrome://tracing")
    add("--csv", metavar="FILE", help="write every row as CSV")
    add("--xlsx", metavar="FILE", help="write all tables as a workbook")
    add("--plot", metavar="FILE", help="draw the operators and the timeline (.png, .svg, .pdf)")

    command("env", "show versions, providers and conflicting onnxruntime packages")
    return root


def check_destinations(model: str, *paths: str | None, are_models: bool = True) -> None:
    """Refuse, before any work, files that cannot be written or would replace the model or one another."""
    from .._model.saving import check_output  # --help and `env` work without onnx

    taken = {Path(model).resolve(): "the model itself"}
    for path in (Path(text) for text in paths if text is not None):
        if (place := path.resolve()) in taken:
            raise UsageError(f"{str(path)!r} is {taken[place]}; choose another file")
        taken[place] = "named twice"
        try:
            check_output(path, model, is_model=are_models)
        except InputError as error:
            raise UsageError(str(error)) from error
        if path.is_dir() or not path.parent.is_dir():
            number = errno.EISDIR if path.is_dir() else errno.ENOENT
            raise OSError(number, os.strerror(number), str(path))
