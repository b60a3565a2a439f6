"""The installation page's recipe without torch: what it installs is enough for all that does not need torch."""

import importlib.metadata
import re
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from .processes import ROOT, command, write_model

SCRIPT = """
import importlib.util, pydoc
import numpy as np
import ortbridge
from ortbridge import *

assert importlib.util.find_spec("torch") is None
assert "class Model" in pydoc.render_doc(ortbridge, renderer=pydoc.plaintext)
X = np.random.default_rng(0).normal(size=(64, 4))
trainer = OrtGradientForwardBackwardOptimizer(Model("model.onnx").with_head(2), learning_rate="Adam", max_iter=5)
trainer.fit(X, X[:, :2]).to_model().save("tuned.onnx")
assert trainer.train_losses_[-1] < trainer.train_losses_[0]
check_gradients("tuned.onnx")
try:
    ortbridge.OnnxModule
except ImportError as error:
    print(error)
"""


def recipe():
    page = (ROOT / "docs" / "installation.md").read_text(encoding="utf-8")
    section = page.partition("## Without torch")[2]
    return re.search(r"^pip install --no-deps \.\npip install (.+)$", section, re.MULTILINE)[1].split()


def test_the_recipe_lists_every_other_dependency():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(recipe()) == {Requirement(text).name for text in dependencies} - {"torch"}


@pytest.mark.slow
def test_an_environment_of_only_those_packages(tmp_path):
    """They are linked in from the running environment, with what they require."""
    venv.create(tmp_path / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(tmp_path / "env")}))
    names, links = recipe(), {"ortbridge": ROOT / "ortbridge"}
    for name in names:
        distribution = importlib.metadata.distribution(name)
        links |= {file.parts[0]: distribution.locate_file(file.parts[0]) for file in distribution.files}
        required = map(Requirement, distribution.requires or ())
        names += [
            r.name for r in required if r.name not in names and (not r.marker or r.marker.evaluate({"extra": ""}))
        ]
    for name in links.keys() - {".."}:
        (packages / name).symlink_to(links[name])
    write_model(tmp_path)

    def python(*arguments):
        return command(tmp_path / "env" / "bin" / "python", *arguments, cwd=tmp_path, env={"PYTHONPATH": ""})

    assert "OnnxModule needs torch" in python("-c", SCRIPT)
    assert "W1" in python("-m", "ortbridge", "inspect", "tuned.onnx")
    assert "onnxruntime" in python("-m", "ortbridge", "env")
