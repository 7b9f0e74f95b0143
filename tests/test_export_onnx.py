"""The ONNX file itself: its names, opset and size, and what it must not hold."""

import sys
from pathlib import Path

import onnx
import pytest
import torch
from test_export_support import Apply, assert_matches, run_onnxruntime, small_net
from torch import nn

import gradckpt
from gradckpt import GradckptError
from gradckpt.exporting import onnx_file

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def shape_of(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_it_is_one_quietly_written_file_with_named_ends_and_no_local_paths(tmp_path, capfd):
    path = tmp_path / "net.onnx"
    gradckpt.export(Apply(lambda x, net: net(x), small_net()), X, path)
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [path]
    graph = onnx.load(path).graph
    assert [(value.name, shape_of(value)) for value in graph.input] == [("x", ["batch", 3, 8, 8])]
    assert [(value.name, shape_of(value)) for value in graph.output] == [("output", ["batch", 5])]
    assert "layers.0.fc.weight" in [weight.name for weight in graph.initializer]
    for local in [".py", sys.prefix, str(Path(__file__).parent), str(tmp_path)]:
        assert local.encode() not in path.read_bytes()


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)

    def forward(self, tokens, mask, offsets):
        scores = (self.embedding(tokens) + offsets).masked_fill(~mask[..., None], 0)
        return {"embedding.weight": scores, "tokens": scores.argmax(-1)}


def test_integer_and_unbatched_inputs_and_names_that_clash(tmp_path):
    model, path = Tokens(), tmp_path / "net.onnx"
    tokens, offsets = torch.randint(20, (5, 7)), torch.randn(7, 4)
    exported = gradckpt.export(model, (tokens[:2], tokens[:2] > 3, offsets), path)
    assert exported.outputs == ["embedding.weight", "tokens_2"]
    assert [shape_of(value) for value in onnx.load(path).graph.input] == [["batch", 7], ["batch", 7], [7, 4]]
    results = run_onnxruntime(path, tokens=tokens, mask=tokens > 3, offsets=offsets)
    assert_matches(results, lambda *inputs: model(*inputs).values(), tokens, tokens > 3, offsets)


@pytest.mark.parametrize(("model", "opset"), [(small_net(), 18), (small_net(), 21), (nn.Conv2d(3, 4, 3), 17)])
def test_the_opset_is_the_one_asked_for(tmp_path, model, opset):
    gradckpt.export(model, X, tmp_path / "net.onnx", opset=opset)
    assert {each.domain: each.version for each in onnx.load(tmp_path / "net.onnx").opset_import} == {"": opset}


@pytest.mark.parametrize("opset", [0, 11, 99])
def test_an_opset_that_cannot_be_had_is_an_error(tmp_path, opset):
    with pytest.raises(GradckptError, match=f"opset {opset}"):
        gradckpt.export(nn.Mish(), X, tmp_path / "net.onnx", opset=opset)
    assert not list(tmp_path.iterdir())


def test_an_op_that_onnx_lacks_is_named(tmp_path, capfd):
    with pytest.raises(GradckptError, match="lgamma") as refusal:
        gradckpt.export(Apply(lambda x: x.abs().lgamma()), X, tmp_path / "net.onnx")
    assert len(str(refusal.value).splitlines()) < 8
    assert capfd.readouterr() == ("", "")


def test_a_branch_that_only_larger_batches_take_is_found(tmp_path):
    with pytest.raises(GradckptError, match="At batch size 9"):
        gradckpt.export(Apply(lambda x: x * (2 if x.shape[0] > 8 else 3)), X, tmp_path / "net.onnx")


def test_weights_past_the_limit_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MOST_BYTES_INLINE", 1000)
    path, sidecar = tmp_path / "net.onnx", tmp_path / "net.onnx.data"
    sidecar.write_text("someone else's")
    with pytest.raises(GradckptError, match="did not generate"):
        gradckpt.export(nn.Linear(8, 100), X, path)
    assert list(tmp_path.iterdir()) == [sidecar]
    sidecar.unlink()
    for model in [nn.Linear(8, 100), nn.Linear(8, 200)]:
        assert gradckpt.export(model, X, path).files == [path, sidecar]
        assert path.stat().st_size < sidecar.stat().st_size
        assert_matches(run_onnxruntime(path, input=X), model, X)
