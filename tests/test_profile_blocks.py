"""The peers find where to checkpoint from a model's structure."""

import pytest
import torch
import torchvision
from torch import nn

import gradckpt
from gradckpt.options import Options
from gradckpt.profiling.blocks import Structure
from gradckpt.profiling.subject import Subject

models = torchvision.models


def names_found(model, x):
    structure = Structure(model, Subject(model, (x,), None, Options()).eager_plan)
    paths = {module: path for path, module in model.named_modules()}
    blocks = structure.blocks()
    chains = [[paths[layer] for layer in chain] for chain in structure.chains(blocks)]
    return [paths[block] for block in blocks], chains, paths.get(structure.main_sequence())


def test_a_resnet_has_its_blocks_and_its_stem_even_inside_a_wrapper():
    model = nn.Sequential(models.ResNet(models.resnet.BasicBlock, [2, 1, 1, 1]))
    blocks, chains, sequence = names_found(model, torch.randn(2, 3, 32, 32))
    assert blocks == ["0.layer1.0", "0.layer1.1", "0.layer2", "0.layer3", "0.layer4"]
    assert chains == [["0.conv1", "0.bn1", "0.relu", "0.maxpool"]] and sequence is None


def test_a_transformer_has_its_layers():
    model = models.VisionTransformer(16, 4, num_layers=3, num_heads=2, hidden_dim=16, mlp_dim=32)
    blocks, _, sequence = names_found(model, torch.randn(2, 3, 16, 16))
    assert blocks == [*(f"encoder.layers.encoder_layer_{index}" for index in range(3)), "heads"]
    assert sequence == "encoder.layers"


def test_a_layer_whose_result_is_used_twice_ends_a_chain():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.act = nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()

        def forward(self, x):
            x = self.norm(self.linear(x))
            return self.act(x) + x

    assert names_found(Skip(), torch.randn(2, 4)) == ([], [["linear", "norm"]], None)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.act = nn.GRU(4, 4), nn.Tanh()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)) for _ in range(3))

    def forward(self, x):
        x = self.act(self.rnn(x)[0])
        for layer in self.layers:
            x = layer(x)
        return x


def preactivated():
    blocks = (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)) for _ in range(4))
    return nn.Sequential(nn.Linear(4, 4), *blocks)


CASES = {
    "blocks that overwrite their input": (preactivated, (256, 4), 3),
    "a growing list": (lambda: models.DenseNet(4, (2, 2), 8, num_classes=3), (2, 3, 32, 32), 3),
    "in-place layers": (lambda: models.vgg.make_layers([4, 4, 4, "M", 4, 4], batch_norm=True), (2, 3, 16, 16), 3),
    "a tuple between layers": (Recurrent, (2, 256, 4), 2),
}


@pytest.mark.parametrize("case", CASES)
def test_peers_run_and_save_memory_despite(case):
    build, shape, count = CASES[case]
    eager, *peers = gradckpt.profile(build(), torch.randn(shape), budgets=[], rounds=0).runs
    assert [run.status for run in peers] == ["measured"] * (count - 1), [run.note for run in peers]
    assert all(run.peak_bytes < eager.peak_bytes for run in peers)
