"""Generated files from each released format. Never regenerate them: they must open unchanged."""

from pathlib import Path

import pytest
import torch
from torch import nn
from training import Net, assert_same, images, step

from gradckpt.runtime import load_source
from gradckpt.runtime.variants import run_program
from gradckpt.trace import trace_step


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda file: file.stem)
def test_a_stored_file_trains_like_eager(file):
    checkpointed = load_source(file.read_text())

    def through_its_own_text(model, x):
        binding = trace_step(model, (x,)).binding
        module = checkpointed(model)
        module.forward = lambda x: run_program(module, binding, binding.gather([x]))
        return module

    states = []
    for wrap in (lambda model, x: model, lambda model, x: checkpointed(model), through_its_own_text):
        torch.manual_seed(0)
        model, x = Net(nn.Dropout(0.2), nn.MaxPool2d(3, 1, 1), depth=2), images(16, 16)
        states.append(step(wrap(model, x), x))
    assert_same(states[1], states[0])
    # Its tiles were admitted on another machine, so on this one they may round differently.
    assert_same(states[2], states[0], rtol=1e-4, atol=1e-6)
