"""Weights as people save them."""

import argparse
import os
import warnings

import numpy as np
import pytest
import torch
import torchvision
from gradckpt_cli.weights import load_weights
from safetensors.torch import save_file, save_model
from torch import nn

from gradckpt import GradckptError


def make_net(classes=3):
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_loads(fresh, file, trained):
    load_weights(fresh, file)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3, "loss": torch.tensor(0.1)},
        lambda state: {"model": state, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9)},
        lambda state: {"model": {"depth": 3}, "model_state_dict": state},
        lambda state: {"model": {"state_dict": prefixed("module.", state)}},
        lambda state: {"state_dict": prefixed("model.", state)},
        lambda state: prefixed("_orig_mod.module.", state),
        lambda state: prefixed("module._orig_mod.", state),
        lambda state: {key.replace("2.", "2._orig_mod."): value for key, value in state.items()},
        lambda state: {key: value for key, value in state.items() if "num_batches_tracked" not in key},
    ],
)
def test_torch_files(tmp_path, pack):
    trained = make_net()
    trained[1].running_mean.normal_()
    torch.save(pack(trained.state_dict()), tmp_path / "mes poids é.pth.tar")
    assert_loads(make_net(), tmp_path / "mes poids é.pth.tar", trained)


def test_safetensors_with_a_prefix(tmp_path):
    trained = make_net()
    save_file(prefixed("module.", trained.state_dict()), tmp_path / "w.safetensors")
    assert_loads(make_net(), tmp_path / "w.safetensors", trained)


def test_safetensors_keep_one_name_of_a_tied_weight(tmp_path):
    trained, fresh = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(trained, tmp_path / "w.safetensors")
    assert_loads(fresh, tmp_path / "w.safetensors", trained)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_real_child_named_module_keeps_its_name(tmp_path, prefix):
    trained, fresh = (nn.ModuleDict({"module": make_net()}) for _ in range(2))
    torch.save(prefixed(prefix, trained.state_dict()), tmp_path / "w.pt")
    assert_loads(fresh, tmp_path / "w.pt", trained)


def test_layers_that_need_their_version_load(tmp_path):
    trained = torchvision.models.mnasnet0_5()
    save_file(trained.state_dict(), tmp_path / "w.safetensors")
    assert_loads(torchvision.models.mnasnet0_5(), tmp_path / "w.safetensors", trained)


def test_every_fault_is_listed_at_once(tmp_path):
    state = make_net(classes=7).state_dict() | {"3.weight": torch.ones(1)}
    del state["0.bias"]
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(GradckptError, match="do not fit") as refusal:
        load_weights(make_net(), tmp_path / "w.pt")
    assert refusal.value.detail.splitlines() == [
        "Missing (1):",
        "  0.bias",
        "Of another shape (2):",
        "  2.weight: [7, 4] in the file, [3, 4] in the model",
        "  2.bias: [7] in the file, [3] in the model",
        "Not in the model (1):",
        "  3.weight",
    ]


def test_weights_of_a_deeper_model_are_refused(tmp_path):
    torch.save(make_net().append(nn.Linear(3, 3)).state_dict(), tmp_path / "w.pt")
    with pytest.raises(GradckptError, match="Not in the model"):
        load_weights(make_net(), tmp_path / "w.pt")


def test_pickled_code_never_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for saved in [{"state_dict": make_net().state_dict(), "extra": MakesAFolder()}, make_net()]:
        torch.save(saved, tmp_path / "w.pt")
        with pytest.raises(GradckptError, match="pickled code"):
            load_weights(make_net(), tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_torchscript_is_not_run(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(make_net()).save(tmp_path / "w.pt")
        with pytest.raises(GradckptError, match="not a file of torch or safetensors weights"):
            load_weights(make_net(), tmp_path / "w.pt")


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("length", [0, 300])
def test_a_file_cut_short(tmp_path, name, length):
    file = tmp_path / name
    (torch.save if name == "w.pt" else save_file)(make_net().state_dict(), file)
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(GradckptError, match="cut short"):
        load_weights(make_net(), file)


@pytest.mark.parametrize(
    ("saved", "message"), [(torch.ones(2), "holds a Tensor"), ({"generator": {"w": torch.ones(2)}}, "generator")]
)
def test_a_file_without_a_state_dict(tmp_path, saved, message):
    torch.save(saved, tmp_path / "w.pt")
    with pytest.raises(GradckptError, match=message):
        load_weights(make_net(), tmp_path / "w.pt")
