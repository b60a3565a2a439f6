"""`python -m tests.rules.operator_table` rewrites the generated part of docs/operators.md."""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

import ortbridge._autodiff.rules  # noqa: F401
from ortbridge._autodiff.custom import OWN_DOMAIN
from ortbridge._autodiff.registry import LOWERINGS, NOT_DIFFERENTIABLE, QUANTISERS, RULES, ZERO_DERIVATIVE
from ortbridge._tracing.expansions.registry import EXPANSIONS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
START, END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"
OPSETS = {"": 28, "ai.onnx.ml": 5}
TITLES = {"": "Standard operators", "ai.onnx.ml": "ai.onnx.ml", "com.microsoft": "com.microsoft"}
ANSWERS = [
    "Differentiable",
    "Straight through",
    "Zero derivative",
    "Not differentiable",
    "Not implemented",
    "Nothing to differentiate",
]

# What the registry cannot say: these are dealt with as the model is read, or depend on an attribute.
SPECIAL = {
    ("", "Scatter"): "Differentiable",
    ("", "Upsample"): "Differentiable",
    ("", "BitCast"): "Not differentiable",
    ("ai.onnx.ml", "ZipMap"): "Differentiable",
}
# Taken while no test has registered a rule of its own.
_TABLES = [
    ("Straight through", set(QUANTISERS)),
    ("Differentiable", {*RULES, *LOWERINGS, *EXPANSIONS}),
    ("Zero derivative", set(ZERO_DERIVATIVE)),
    ("Not differentiable", set(NOT_DIFFERENTIABLE)),
]


def _schemas():
    found = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if schema.since_version <= OPSETS.get(schema.domain, 0):
            found[schema.domain, schema.name] = schema
    return found


def _takes_floats(formals):
    return any("float" in name or "double" in name for formal in formals for name in formal.types)


def _answer(key, schema):
    if key in SPECIAL:
        return SPECIAL[key]
    for answer, table in _TABLES:
        if key in table:
            return answer
    if not (_takes_floats(schema.inputs) and _takes_floats(schema.outputs)):
        return "Nothing to differentiate"
    return "Differentiable" if schema.has_function or schema.has_context_dependent_function else "Not implemented"


def tables():
    schemas, names = _schemas(), defaultdict(list)
    for key in sorted(set(schemas).union(*(table for _, table in _TABLES))):
        names[key[0], _answer(key, schemas.get(key))].append(key[1])
    lines = []
    for domain in sorted({domain for domain, _ in names} - {OWN_DOMAIN}):
        lines += ["", f"## {TITLES.get(domain, domain)}"]
        for answer in ANSWERS:
            if listed := names.get((domain, answer)):
                lines += ["", *textwrap.wrap(f"**{answer}** ({len(listed)}): {', '.join(listed)}.", 120)]
    return "\n".join(lines) + "\n\n"


def current_page():
    before, rest = PAGE.read_text(encoding="utf-8").split(START)
    return before + START + tables() + END + rest.split(END)[1]


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
