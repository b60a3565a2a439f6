"""Installed outside the checkout, the README's first example and the command line work."""

import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

from .processes import ROOT, command, python, script_of, write_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    clone = tmp_path_factory.mktemp("sources") / "clone"
    generated = shutil.ignore_patterns(
        ".*", "*.egg-info", "__pycache__", "build", "dist", "node_modules", "out", "site"
    )
    shutil.copytree(ROOT, clone, ignore=generated)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Everything"]):
        command("git", *arguments, cwd=clone)
    return clone


@pytest.fixture(scope="module")
def sources(clone):
    """What to give pip for each way of installing."""
    folder = clone.parent
    python("-m", "build", "--no-isolation", "--outdir", folder, clone, cwd=folder)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+{clone.as_uri()}"}


def environment_with_our_dependencies(folder):
    """Borrows them from the running one. A borrowed folder's .pth files are not read, so the checkout stays out."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return packages


def files_of(package):
    return {p.relative_to(package) for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts}


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_installed_package(way, sources, clone, tmp_path):
    packages, scripts = environment_with_our_dependencies(tmp_path / "env"), tmp_path / "env" / "bin"

    def run(program, *arguments):
        return command(scripts / program, *arguments, cwd=tmp_path, env={"PYTHONPATH": ""})

    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run("python", "-m", "pip", "install", *offline, sources[way])
    assert run("python", "-c", "import ortbridge; print(ortbridge.__file__)").startswith(str(packages))
    assert files_of(packages / "ortbridge") == files_of(clone / "ortbridge")

    write_model(tmp_path)
    assert "W1" in run("ortbridge", "inspect", "model.onnx")
    run("python", "-m", "ortbridge", "grad", "model.onnx", "-o", "gradient.onnx")
    assert (tmp_path / "gradient.onnx").exists()
    example = script_of(ROOT / "README.md", blocks=1)
    assert "ortbridge" in example
    run("python", "-c", example)
