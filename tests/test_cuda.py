"""What only a GPU can show. These skip without one."""

import pytest
import torch
import torchvision
from training import FORMS, assert_loops_match, loss_of, state_of

import gradckpt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def build():
    return torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)


def batch():
    return torch.randn(32, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)


def train(model, x):
    with torch.autocast("cuda", torch.bfloat16):
        result = model(x)
    loss_of(result).backward()
    return result


def step_memory(model, x):
    train(model, x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    train(model, x)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("backward", FORMS)
def test_aten_kernels_give_eagers_bits_with_deterministic_cudnn(backward, monkeypatch):
    def loop(model):
        for _ in range(2):
            yield state_of(model, output=train(model, batch()))

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert_loops_match(build, loop, lambda: (None, None), budget="40%", backward=backward, kernels="aten")


@pytest.mark.parametrize("kernels", ["aten", "fused"])
def test_the_budget_holds(kernels):
    model, x = build(), batch()
    eager = step_memory(model, x)
    with torch.autocast("cuda", torch.bfloat16):
        fast = gradckpt.compile(model, (x,), budget=eager // 4, kernels=kernels)
    assert step_memory(fast, x) <= eager // 4
