"""A user's folder in which tests write model files and run the command, in this process."""

import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from gradckpt_cli.app import main
from gradckpt_cli.loading import load
from gradckpt_cli.recipe import recipe_for

IMPORTS = "import torch\nfrom torch import nn\n"
NET = """
class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(width)

    def forward(self, x):
        return torch.relu(self.bn(self.conv(x)) + x)

class Net(nn.Module):
    def __init__(self, num_classes=5, depth=3):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.Sequential(*(Block(8) for _ in range(depth)))
        self.head = nn.Linear(8, num_classes)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))
"""
EXAMPLE = "def example_inputs(): return (torch.randn(4, 3, 16, 16),)"


class Workspace:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def write(self, name, *parts, **how):
        """Write a Python file that starts with torch's imports."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = IMPORTS + "".join(textwrap.dedent(part).strip("\n") + "\n" for part in parts)
        path.write_text(text, **{"encoding": "utf-8", **how})
        return path

    def load(self, model="model.py", weights=None, **options):
        self.forget_imports()
        return load(recipe_for(model).with_options(**options), weights and Path(weights))

    def run(self, *argv):
        self.forget_imports()
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(word) for word in argv])
        out, err = self._capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    def succeeds(self, *argv):
        result = self.run(*argv)
        assert result.status == 0, result.err
        return result

    def refuses(self, *argv):
        """Run a command that must fail cleanly, and return its message."""
        result = self.run(*argv)
        assert result.status == 1
        return result.err[result.err.index("error: ") :]

    def forget_imports(self):
        """Each real command is a new process, which has imported none of the user's files."""
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if str(self.folder) in repr(spec):
                del sys.modules[name]


@pytest.fixture
def workspace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    workspace = Workspace(tmp_path, capsys)
    yield workspace
    workspace.forget_imports()
