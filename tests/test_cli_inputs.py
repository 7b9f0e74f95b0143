"""Inputs as people describe them, or leave them to be worked out."""

import pytest
import torch
from gradckpt_cli.input_spec import InputSpec, parse_inputs
from test_cli_support import EXAMPLE, NET

from gradckpt import GradckptError

pytest_plugins = ["test_cli_support"]

TEXT_MODEL = """
class Text(nn.Embedding):
    def __init__(self): super().__init__(50, 4)
    def forward(self, tokens, extra=None, *, mask=None, gain=1.0): ...
"""


@pytest.mark.parametrize(
    "typed",
    [
        "32x3x224x224",
        "32,3,224,224",
        "(32, 3, 224, 224)",
        "(32, 3, 224, 224,)",
        "[32,3,224,224]",
        " 32 X 3 X 224 X 224 ",
        "32 3 224 224",
        "32*3*224*224",
        "32x3x224x224".replace("x", "\N{MULTIPLICATION SIGN}"),
        "torch.Size([32, 3, 224, 224])",
    ],
)
def test_shapes(typed):
    assert InputSpec.parse(typed) == InputSpec((32, 3, 224, 224))


@pytest.mark.parametrize(
    ("typed", "spec"),
    [
        ("8x128:long", InputSpec((8, 128), "int64")),
        ("i64[8,128]", InputSpec((8, 128), "int64")),
        ("ids = (8, 128):torch.int32:1000", InputSpec((8, 128), "int32", 1000, "ids")),
        ("t=()", InputSpec((), name="t")),
    ],
)
def test_names_and_types_parse_and_print(typed, spec):
    assert InputSpec.parse(typed) == InputSpec.parse(str(spec)) == spec


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ([""], "cannot read ''"),
        (["Nx3x8x8"], "'n' is not a size"),
        (["-1,3"], "'-1' is not a size"),
        (["0x3"], "'0' is not a size"),
        (["2xx3"], "'' is not a size"),
        (["2x3.5"], "'3.5' is not a size"),
        (["2x3:quad"], "'quad' is not a type"),
        (["2x3:uint8:300"], "cannot hold the integers below 300"),
        (["2x3:float32:3"], "cannot hold"),
        (["a=2", "a=3"], "a is given twice"),
        (["1x" * 16 + "1"], "limit of 16"),
        (["100000x3x224x224"], "limit of 8.00 GiB"),
        (["1024x1024x1024"] * 3, "limit of 8.00 GiB"),
    ],
)
def test_bad_inputs(typed, message):
    with pytest.raises(GradckptError, match=message):
        parse_inputs(typed)


def test_several_inputs_and_integer_inputs(workspace):
    workspace.write("model.py", TEXT_MODEL)
    loaded = workspace.load(inputs=["8x128:int64:50", "mask=8x128:bool", "8x4"])
    tokens, extra = loaded.args
    assert (tokens.dtype, tokens.shape, tokens.min(), tokens.max()) == (torch.int64, (8, 128), 0, 49)
    assert (extra.dtype, loaded.kwargs["mask"].dtype) == (torch.float32, torch.bool)


def test_an_untyped_input_takes_the_models_type(workspace):
    workspace.write("model.py", NET, "model = Net().double()")
    assert workspace.load(inputs=["2x3x8x8"]).args[0].dtype == torch.float64


@pytest.mark.parametrize(
    ("example", "positional", "named"),
    [("torch.ones(2)", 1, []), ("[torch.ones(2), 3]", 2, []), ("{'tokens': torch.ones(2)}", 0, ["tokens"])],
)
def test_forms_of_example_inputs(workspace, example, positional, named):
    workspace.write("model.py", TEXT_MODEL, f"def example_inputs(): return {example}")
    loaded = workspace.load()
    assert (len(loaded.args), list(loaded.kwargs)) == (positional, named)


def test_input_replaces_the_examples_and_keeps_other_keywords(workspace):
    workspace.write("model.py", TEXT_MODEL, EXAMPLE, "def example_kwargs(): return {'mask': None, 'gain': 2.0}")
    loaded = workspace.load(inputs=["3x5:int64", "mask=3x5:bool"])
    assert (loaded.args[0].shape, loaded.kwargs["mask"].shape, loaded.kwargs["gain"]) == ((3, 5), (3, 5), 2.0)


def test_inputs_that_forward_does_not_take(workspace):
    workspace.write("model.py", NET)
    with pytest.raises(GradckptError, match=r"do not fit Net.forward\(x\): too many"):
        workspace.load(inputs=["2x3x8x8", "2x3x8x8"])


def test_examples_over_the_limit(workspace):
    workspace.write("model.py", NET, "def example_inputs(): return torch.ones(1).expand(10**6, 3, 224, 224)")
    with pytest.raises(GradckptError, match="more than the limit"):
        workspace.load()


def test_channels_last_reaches_weights_and_nested_images(workspace):
    workspace.write("model.py", NET, "def example_inputs(): return {'image': torch.ones(2, 3, 8, 8).requires_grad_()}")
    loaded = workspace.load(channels_last=True)
    image = loaded.args[0]["image"]
    assert image.stride()[1] == loaded.model.stem.weight.stride()[1] == 1
    assert image.is_leaf and image.requires_grad


def test_an_absent_device_lists_the_present_ones(workspace):
    workspace.write("model.py", NET, EXAMPLE)
    with pytest.raises(GradckptError, match=r"no device 'cuda:99'[\s\S]*--device cpu"):
        workspace.load(device="cuda:99")


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        (NET, "32x3x224x224"),
        (
            "model = nn.Sequential(nn.Conv2d(1, 2, 5), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(1152, 3))",
            "32x1x28x28",
        ),
        (
            """
            class Spills(nn.Conv2d):
                def __init__(self): super().__init__(3, 1, 1)
                def forward(self, x): return super().forward(x).view(-1, 32 * 32)
            """,
            "32x3x32x32",
        ),
        ("import timm\nmodel = timm.create_model('vit_tiny_patch16_224', img_size=48, depth=1)", "32x3x48x48"),
    ],
)
def test_an_image_input_is_worked_out_and_announced(workspace, capsys, source, shape):
    workspace.write("model.py", source)
    loaded = workspace.load()
    assert loaded.args[0].shape == InputSpec.parse(shape).shape
    assert f"--input {shape}" in capsys.readouterr().err
    assert not any(count for name, count in loaded.model.named_buffers() if "num_batches_tracked" in name)


@pytest.mark.parametrize("source", [TEXT_MODEL, "model = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Linear(7, 2))"])
def test_other_models_are_asked_for_an_input(workspace, source):
    workspace.write("model.py", source)
    with pytest.raises(GradckptError, match=r"cannot work out an input[\s\S]*--input"):
        workspace.load()
