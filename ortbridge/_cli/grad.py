"""`ortbridge grad`."""

from __future__ import annotations

import argparse

from .._compile.exports import gradient_model, jacobian_model, tangent_model
from .._model.protos import listed, printable
from .._model.saving import save_model
from ..errors import ModelError
from .arguments import UsageError, check_destinations
from .outcome import Outcome


def run(args: argparse.Namespace) -> Outcome:
    if args.forward + args.jacobian + args.hessian > 1:
        raise UsageError("choose one of --forward, --jacobian and --hessian")
    if args.per_row and not (args.jacobian or args.hessian):
        raise UsageError("--per-row needs --jacobian or --hessian")
    check_destinations(args.model, args.output)
    try:
        if args.jacobian or args.hessian:
            model = jacobian_model(args.model, args.wrt, args.of, order=1 + args.hessian, per_row=args.per_row)
        else:
            model = (tangent_model if args.forward else gradient_model)(args.model, args.wrt, args.of)
    except ModelError as error:
        message = str(error).replace("with wrt=", "with --wrt ('*' is every weight)").replace("with of=", "with --of")
        raise ModelError(message) from error
    save_model(model, args.output)
    inputs, outputs = ([item.name for item in items] for items in (model.graph.input, model.graph.output))
    text = f"Wrote {printable(args.output)}\n  inputs:  {listed(inputs, 8)}\n  outputs: {listed(outputs, 8)}"
    return Outcome({"file": args.output, "inputs": inputs, "outputs": outputs}, text)
