"""Generated files from each released format. Never regenerate them: they must open unchanged."""

from pathlib import Path

import pytest
import torch
from torch import nn
from training import Net, assert_same, images, step

from gradckpt.runtime import load_source
from gradckpt.runtime.variants import run_program
from gradckpt.specialise import Specialiser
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


# As version 0.1.0 wrote it, for the model below. Its plan names the copies that are now dropped.
IN_PLACE_SILU = {
    "options": {"budget": "50%", "slowdown": None, "backward": "scheduled", "kernels": "auto", "reserve": None},
    "setting": "Sequential(f32[8,8,32,32]) on cpu",
    "graph": "b33879dded3a5c089f17",
    "machine": "81e8b549fc0c6d00ee5d",
    "peak": 2371552,
    "eager_peak": 5252736,
    "outline": "9b91182ea5787a7b2daf",
    "plan": [
        "eNqNlEtOxDAMhq8SZd1FnmVg0YugUZQ+BCNKW3U6gyrE3aEFmsRpmuyi2Pns3479iavbdMVP6PkxQ/SUIfaQIZ5nSMhzhvB1",
        "aobVils9NyNRVOm6Vv2Af4x/V8Q6U9Xp6XJvVKmn6lV1/fjuOjNFi3/f5XozUR9NLTSNoalBU4BmPppZaBZDM4NmAM19NLfQ",
        "PIbmBs0BWvhoYaFFDC0MWgC09NHSQssYWhq0/EWv5xwEYcv5ZdS1Mq/gFS1CDn4Gpa7ePvRYby5V39379jZd+i7NuFPicrZD",
        "6GFo52Kn2ECLcBIXiYlbteJHod0vBH9IWB07NnPwdYEmbuKwFDHg+Toli6ZQVwJjujuPwdK4jnAuw9oF2Ahe8nY/WWo/+XHQ",
        "3A1CYxWyqwSfbkVjwdUbLJrrCFewvWtjgsWx4JObNUkWTKBg4jSEpDZERsZ/FYnPX99zwliF",
    ],
}


def test_a_plan_with_saved_copies_keeps_its_share_at_another_size():
    blocks = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(inplace=True)) for _ in range(6))
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1))
    record = Specialiser(model, IN_PLACE_SILU).specialise((torch.randn(16, 8, 32, 32),), {}).program.record
    assert record["peak"] <= 0.5 * record["eager_peak"]
