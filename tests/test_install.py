"""Install the package as a user would, outside the checkout, and run its main job."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest
from test_cli_support import EXAMPLE, IMPORTS, NET

CHECKOUT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*argv, cwd):
    result = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the checkout's present files, so that building leaves nothing in the checkout."""
    clone = tmp_path / "clone"
    shutil.copytree(CHECKOUT, clone, ignore=lambda folder, names: [n for n in names if not is_source(Path(folder, n))])
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy", cwd=clone)
    return clone


def is_source(path):
    return path.parent != CHECKOUT or path.suffix in [".toml", ".md"] or path.name in ["gradckpt", "cli"]


def install(requirement, environment):
    """Install into a new environment, which borrows the dependencies of this one. Returns its site-packages."""
    venv.create(environment, symlinks=True)
    run(*PIP, "--python", environment / "bin/python", "install", "--no-deps", requirement, cwd=environment)
    (packages,) = environment.glob("lib/*/site-packages")
    # A path given this way does not bring along the editable install of the checkout.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return packages


# One form each, because every new copy has numba compile the planner's loops again.
@pytest.mark.parametrize(("origin", "backward"), [("wheel", "scheduled"), ("git", "autograd")])
def test_an_installed_copy_compiles(tmp_path, clone, origin, backward):
    requirement = f"git+{clone.as_uri()}"
    if origin == "wheel":
        run(*PIP, "wheel", "--no-deps", clone, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    packages = install(requirement, tmp_path / "env")
    shutil.rmtree(clone)

    (distribution,) = distributions(path=[str(packages)])
    shipped = set(map(str, distribution.files))
    modules = {str(path.relative_to(CHECKOUT)) for path in (CHECKOUT / "gradckpt").rglob("*.py")}
    assert modules | {"gradckpt/py.typed", "gradckpt_cli/py.typed"} <= shipped
    assert {path.name for path in CHECKOUT.glob("CHANGELOG*")} <= {path.name for path in distribution.files}
    assert distribution.read_text("top_level.txt").split() == ["gradckpt", "gradckpt_cli"]
    always_installed = " ".join(line for line in distribution.requires if "extra ==" not in line)
    assert "onnxruntime" in always_installed
    assert "opencv" not in always_installed and "timm" not in always_installed

    (tmp_path / "model.py").write_text(IMPORTS + NET + EXAMPLE)
    run(tmp_path / "env/bin/gradckpt", "compile", "model.py", "--backward", backward, cwd=tmp_path)
    train = """
import gradckpt, model, model_ckpt
model_ckpt.Checkpointed(model.Net())(*model.example_inputs()).sum().backward()
print(gradckpt.__file__)
"""
    assert run(tmp_path / "env/bin/python", "-c", train, cwd=tmp_path).startswith(str(packages))
