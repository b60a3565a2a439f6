"""`ortbridge grad`."""

from __future__ import annotations

import argparse

from .._autodiff.export import gradient_model
from .._graph.protos import printable
from .._graph.saving import save_model
from ..errors import ModelError
from .arguments import check_destinations
from .outcome import Outcome

_MOST_LISTED = 8


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return printable(", ".join(names[:_MOST_LISTED])) + more


def run(args: argparse.Namespace) -> Outcome:
    check_destinations(args.model, args.output)
    try:
        model = gradient_model(args.model, args.wrt, args.of)
    except ModelError as error:
        message = str(error).replace("with wrt=", "with --wrt ('*' is every weight)").replace("with of=", "with --of")
        raise ModelError(message) from error
    save_model(model, args.output)
    inputs, outputs = ([item.name for item in items] for items in (model.graph.input, model.graph.output))
    text = f"Wrote {printable(args.output)}\n  inputs:  {_listed(inputs)}\n  outputs: {_listed(outputs)}"
    return Outcome({"file": args.output, "inputs": inputs, "outputs": outputs}, text)
