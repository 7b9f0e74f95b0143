"""Runs the README's commands and code, with the example's batch made small."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)\n```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_commands(tmp_path):
    example = shutil.copytree(ROOT / "examples", tmp_path / "examples") / "resnet50.py"
    example.write_text(
        example.read_text().replace("16, 3, 224, 224", "2, 3, 32, 32").replace("resnet50()", "resnet18()")
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # test_install.py covers installing, and CI runs the test command.
    commands = [
        part for block in blocks("sh") for part in block.split(" && ") if not part.startswith(("pip", "pytest"))
    ]
    output = ""
    for command in commands:
        run = subprocess.run(
            command, shell=True, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr
        output += run.stdout
    assert "step 2  loss" in output
    assert (tmp_path / "report.html").exists()


def test_ci_runs_the_test_command():
    (command,) = (block for block in blocks("sh") if "pytest" in block)
    assert command in (ROOT / ".ci" / "run").read_text()


def test_the_code():
    (code,) = blocks("python")
    exec(code, names := {})
    assert names["model"].conv1.weight.grad.any()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if heading:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_fine_tuning_example_without_its_download():
    small = ["--steps=3", "--batch=4", "--size=32", "--no-pretrained"]
    run = subprocess.run([sys.executable, ROOT / "examples" / "finetune.py", *small], capture_output=True, text=True)
    assert "All 3 losses are identical" in run.stdout, run.stderr
