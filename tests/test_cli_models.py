"""Model files as people write them."""

import sys
from pathlib import Path

import pytest
import torch
from test_cli_support import EXAMPLE, NET

from gradckpt import GradckptError

pytest_plugins = ["test_cli_support"]

ONE_INPUT = {"inputs": ["2x3x8x8"]}
RESNETS = """
class Plain(nn.Module): pass
class Bottleneck(nn.Module): pass
class ResNet(nn.Module):
    def __init__(self, block, depth): super().__init__()
def resnet18(): return ResNet(Plain, 18)
def resnet50(): return ResNet(Bottleneck, 50)
def train(): print(resnet18())
"""


@pytest.mark.parametrize(
    ("rest", "name"),
    [
        ("", "Net"),
        ("def build(): return Net()\nspare = Net()", "build"),
        ("model = Net()\nstem = model.stem\ncriterion = nn.CrossEntropyLoss()", "model"),
        ("model = nn.DataParallel(Net())", "model"),
        ("class FocalLoss(nn.Module): pass", "Net"),
        ("class Swish(nn.Module): pass\nACTS = [Swish]\ndef act(): return ACTS[0]()\nclass Net(Net): f = act", "Net"),
        ("backbone = Block(8)\nclass Net(Net): first = backbone, Block", "Net"),
        ("class Net(Net):\n def __init__(s, n): super().__init__(n); Block\ndef tiny(): return Net(2)", "tiny"),
        ("if __name__ == '__main__':\n    raise SystemExit('training started')", "Net"),
        ("import argparse\nargparse.ArgumentParser().parse_args()", "Net"),
    ],
)
def test_the_model_is_found(workspace, rest, name):
    workspace.write("model.py", NET, rest)
    loaded = workspace.load(**ONE_INPUT)
    assert loaded.recipe.model.name == name
    assert type(loaded.model).__name__ == "Net"


@pytest.mark.parametrize(
    ("parts", "names"),
    [
        ([NET, "class Critic(nn.Module): pass"], ["Net", "Critic"]),
        ([NET, "class Wide(Net): pass"], ["Net", "Wide"]),
        ([NET, "student, teacher = Net(), Net()"], ["student", "teacher"]),
        ([NET, "teacher = nn.Linear(2, 2)"], ["teacher", "Net"]),
        ([RESNETS], ["resnet18", "resnet50"]),
    ],
)
def test_several_candidates_are_listed(workspace, parts, names):
    workspace.write("model.py", *parts)
    with pytest.raises(GradckptError, match="2 candidates") as refusal:
        workspace.load(**ONE_INPUT)
    assert refusal.value.detail.split() == [f"model.py:{name}" for name in names]


def test_constructor_arguments_are_literals_or_stay_text(workspace):
    workspace.write("model.py", NET, "def build(**given):\n net = Net(); net.given = given; return net")
    typed = [
        "n=10",
        "drop-rate = 0.1",
        "sizes=2,3",
        "act=gelu",
        "bias=false",
        "id='7'",
        "run=1#2",
        "code=exit(1)",
        "e=",
    ]
    assert workspace.load(args=typed, **ONE_INPUT).model.given == {
        "n": 10,
        "drop_rate": 0.1,
        "sizes": (2, 3),
        "act": "gelu",
        "bias": False,
        "id": "7",
        "run": "1#2",
        "code": "exit(1)",
        "e": "",
    }


def test_arguments_go_to_the_class_and_not_to_an_instance(workspace):
    workspace.write("model.py", NET, "model = Net()")
    assert workspace.load(args=["num_classes=7"], **ONE_INPUT).model.head.out_features == 7


@pytest.mark.parametrize("model", ["torchvision.models:resnet18", "timm:resnet18", "timm/resnet18.a1_in1k"])
def test_library_models(workspace, model):
    assert workspace.load(model, args=["num_classes=7"], **ONE_INPUT).model.fc.out_features == 7


@pytest.mark.parametrize(
    ("line", "with_init"),
    [
        ("from parts import Net", False),
        ("from parts import Net", True),
        ("from .parts import Net", False),
        ("from .parts import Net", True),
        ("from ..nets.parts import Net", False),
        ("from project.nets.parts import Net", True),
    ],
)
def test_imports_resolve(workspace, line, with_init):
    workspace.write("my work/project/nets/parts.py", NET)
    workspace.write("my work/project/nets/model.py", line, "def build(): return Net()")
    if with_init:
        workspace.write("my work/project/__init__.py")
        workspace.write("my work/project/nets/__init__.py", "from .model import build")
    assert workspace.load("my work/project/nets/model.py", **ONE_INPUT).model.head.out_features == 5


def test_a_module_in_this_folder_can_be_named(workspace):
    workspace.write("zoo/nets.py", NET)
    assert len(workspace.load("zoo.nets:Net", args=["depth=1"], **ONE_INPUT).model.blocks) == 1


@pytest.mark.parametrize("name", ["MODEL.PY", "réseau v1.2.py", "模型.py"])
def test_any_file_name_will_do(workspace, name):
    workspace.write(name, NET, EXAMPLE)
    assert workspace.load(name).recipe.model.name == "Net"


def test_a_file_named_like_a_library_does_not_replace_it(workspace):
    workspace.write("inspect.py", NET, EXAMPLE)
    workspace.load("inspect.py")
    assert hasattr(sys.modules["inspect"], "signature")


def test_a_file_that_changes_folder_does_not_move_the_command(workspace):
    workspace.write("src/model.py", NET, EXAMPLE, "import os; os.chdir(os.path.dirname(__file__))")
    model = workspace.load("src/model.py").model
    model.head.bias.data.fill_(7)
    torch.save(model.state_dict(), workspace.folder / "best.pt")
    assert workspace.load("src/model.py", weights="best.pt").model.head.bias[0] == 7
    assert Path.cwd() == workspace.folder


def test_only_a_wholly_eval_model_is_put_in_train_mode(workspace):
    frozen = "def frozen():\n net = Net(); net.blocks.eval(); return net"
    workspace.write("model.py", NET, EXAMPLE, "def build(): return Net().eval()", frozen)
    assert all(part.training for part in workspace.load().model.modules())
    assert not workspace.load("model.py:frozen").model.blocks.training


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("width = 1 / 0", "ZeroDivisionError"),
        ("def build(:", "SyntaxError"),
        ("import not_installed", "install not_installed"),
        ("raise SystemExit('no data')", "no data"),
        ("def build(): return nn.Conv2d(3, 8, 1, groups=2)", "divisible by groups"),
        ("def build(): return __import__('timm').create_model('resnet0')", "Unknown model"),
        ("build = nn.ReLU; example_inputs = lambda: torch.load('absent.pt')", "absent.pt"),
    ],
)
def test_a_failure_shows_the_users_line(workspace, line, cause):
    workspace.write("model.py", line)
    with pytest.raises(GradckptError, match=cause) as refusal:
        workspace.load()
    assert f"model.py:3\n    {line}" in str(refusal.value)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        ("absent.py", [], "cannot read absent.py: No such file"),
        ("empty.py", [], "found no model in empty.py"),
        ("sys", [], "found no model in sys"),
        ("notes.txt", [], "not a .py file"),
        ("resnet50", [], "no module named resnet50"),
        ("model.py:net", [], "did you mean Net"),
        ("timm:resnet_50", [], "did you mean resnet50"),
        ("model.py:Block", [], "missing a required argument: 'width'"),
        ("model.py", ["classes=3"], "unexpected keyword argument 'classes'\n  It takes: num_classes, depth"),
        ("model.py", ["10"], "NAME=VALUE"),
        ("model.py:example_inputs", [], "type tuple, not a torch.nn.Module"),
    ],
)
def test_a_wrong_model_is_explained(workspace, model, args, message):
    workspace.write("model.py", NET, EXAMPLE)
    workspace.write("empty.py")
    workspace.write("notes.txt")
    with pytest.raises(GradckptError, match=message):
        workspace.load(model, args=args)
