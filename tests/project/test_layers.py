"""Who may import whom, and what an import costs."""

import ast
import importlib.util
import re
import sys
import tomllib

import pytest

from .processes import ROOT, python, write_model

BASE = {"errors", "_events"}
FORMAT = {"numpy", "ml_dtypes", "onnx", "google"}
ENGINE = {"_graph", "_autodiff", "_runtime"}
DISPLAY = {"pandas", "matplotlib", "openpyxl", "graphviz"}
ANYTHING = None

# Our packages and the libraries that each layer may import, anywhere in its files.
MAY_IMPORT = {
    "errors": set(),
    "_events": {"errors"},
    "_graph": BASE | FORMAT,
    "_autodiff": BASE | FORMAT | {"_graph"},
    "_runtime": BASE | FORMAT | {"_graph", "onnxruntime"},
    "_bridge": BASE | FORMAT | ENGINE | {"torch"},
    "_training": BASE | FORMAT | ENGINE | {"sklearn", "scipy", "tqdm"},
    "profiling": BASE | FORMAT | ENGINE | DISPLAY,
    "testing": ANYTHING,
    "plotting": ANYTHING,
    "_cli": ANYTHING,
    "__init__": ANYTHING,
    "__main__": ANYTHING,
}
DISTRIBUTIONS = {"google": "protobuf", "sklearn": "scikit-learn"}


def imports_of(path):
    """The layers and the libraries, other than Python's own, that a file imports."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        tops = {name.removeprefix("ortbridge.").partition(".")[0] for name in names}
        yield from tops - sys.stdlib_module_names - {"__version__"}


@pytest.fixture(scope="module")
def imports():
    """(layer, file, what it imports from outside its layer)"""
    found = []
    for path in (ROOT / "ortbridge").rglob("*.py"):
        file = path.relative_to(ROOT / "ortbridge")
        layer = file.parts[0].removesuffix(".py")
        found += [(layer, str(file), name) for name in set(imports_of(path)) - {layer}]
    return found


def test_each_layer_imports_only_what_lies_below_it(imports):
    assert {layer for layer, _, _ in imports} - MAY_IMPORT.keys() == set()
    limited = [entry for entry in imports if MAY_IMPORT[entry[0]] is not ANYTHING]
    assert [(file, name) for layer, file, name in limited if name not in MAY_IMPORT[layer]] == []


def test_the_dependencies_are_exactly_the_libraries_we_import(imports):
    def names(requirements):
        return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    libraries = {DISTRIBUTIONS.get(name, name) for _, _, name in imports if name not in MAY_IMPORT}
    assert libraries - names(project["optional-dependencies"]["profile"]) == names(project["dependencies"])


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("pass", "torch sklearn pandas matplotlib"),
        ("ortbridge.gradient_model('model.onnx'); ortbridge.profiling.add_hook", "torch sklearn pandas matplotlib"),
        ("ortbridge.OrtGradientForwardBackwardOptimizer('model.onnx').fit([[1, 2, 3, 4]], [1])", "torch matplotlib"),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, unwanted, tmp_path):
    write_model(tmp_path)
    loaded = python("-c", f"import sys, ortbridge; {code}; print(*sys.modules)", cwd=tmp_path).split()
    assert "ortbridge" in loaded
    # onnxruntime-training imports torch by itself.
    runtime = "import onnxruntime;" if "onnxruntime" in loaded else ""
    unavoidable = python("-c", f"import sys; {runtime} print(*sys.modules)", cwd=tmp_path).split()
    assert not set(unwanted.split()) & (set(loaded) - set(unavoidable))
