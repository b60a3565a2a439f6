"""Who may import whom, and what an import costs."""

import ast
import graphlib
import importlib.util
import re
import sys
import tomllib
from collections import defaultdict

import pytest

from .processes import ROOT, python, write_model

BASE = {"errors", "_events"}
FORMAT = {"numpy", "ml_dtypes", "onnx", "google"}
GRAPHS = {"_ir", "_model", "_tracing"}
ENGINE = GRAPHS | {"_autodiff", "_batching", "_runtime", "_tuning", "_compile"}
DISPLAY = {"pandas", "matplotlib", "openpyxl", "graphviz"}
ANYTHING = None

# Our packages and the libraries that each layer may import, anywhere in its files.
MAY_IMPORT = {
    "errors": set(),
    "_events": {"errors"},
    "_graph": {"_ir"},
    "_ir": BASE | FORMAT,
    "_model": BASE | FORMAT | {"_ir"},
    "_tracing": BASE | FORMAT | GRAPHS,
    "_autodiff": BASE | FORMAT | GRAPHS,
    "_batching": BASE | FORMAT | GRAPHS,
    "_runtime": BASE | FORMAT | GRAPHS | {"onnxruntime"},
    "_tuning": BASE | FORMAT | GRAPHS | {"_batching", "_runtime", "_autodiff"},
    "_compile": BASE | FORMAT | ENGINE,
    "_editing": BASE | FORMAT | ENGINE | {"safetensors"},
    "_bridge": BASE | FORMAT | ENGINE | {"_editing", "_training", "torch"},
    "_training": BASE | FORMAT | ENGINE | {"_editing", "sklearn", "scipy", "tqdm", "torch"},
    "profiling": BASE | FORMAT | ENGINE | DISPLAY,
    "testing": ANYTHING,
    "plotting": ANYTHING,
    "_cli": ANYTHING,
    "__init__": ANYTHING,
    "__main__": ANYTHING,
}
DISTRIBUTIONS = {"google": "protobuf", "sklearn": "scikit-learn"}


def names_imported(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_of(path):
    """The layers and the libraries, other than Python's own, that a file imports."""
    tops = {name.removeprefix("ortbridge.").partition(".")[0] for name in names_imported(path)}
    return tops - sys.stdlib_module_names - {"__version__"}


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


def test_no_files_import_one_another_in_a_cycle():
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "ortbridge").rglob("*.py")
    }
    edges = {
        module: {name if name in modules else name.rpartition(".")[0] for name in names_imported(path)} & modules.keys()
        for module, path in modules.items()
    }
    edges["ortbridge"] = set()  # it names its members only for type checkers, and imports them on first use
    assert "ortbridge._ir.graph" in edges["ortbridge._ir.builder"]
    graphlib.TopologicalSorter(edges).prepare()


def test_no_class_name_means_two_things():
    homes = defaultdict(list)
    for path in (ROOT / "ortbridge").rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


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
