"""What only a GPU can show. These skip without one."""

import pytest
import torch
import torchvision
from test_checksum import CHECKS
from test_data_writes import REFUSAL, Stack, clip_one_element, flip_two_signs
from training import FORMS, assert_loops_match, loss_of, state_of

import gradckpt
from gradckpt.runtime.checksum import OnDevice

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


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("has_triton", [True, False])
def test_checksums(check, has_triton, monkeypatch):
    def checksums(tensors):
        found = OnDevice(dict(enumerate(tensors))).wait()
        return [found[index] for index in range(len(tensors))]

    if has_triton:
        pytest.importorskip("triton")
    monkeypatch.setattr(OnDevice, "has_triton", has_triton)
    check(checksums, "cuda")
    assert OnDevice.has_triton == has_triton


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("change", [clip_one_element, flip_two_signs])
def test_a_write_through_data_is_refused_by_the_same_backward(change, backward):
    x = torch.randn(64, 8, 16, device="cuda")
    model = gradckpt.compile(Stack("conv").cuda(), (x,), budget="min", backward=backward, kernels="aten")
    model(x).sum().backward()
    loss = model(x).sum()
    change(model.layers[0].weight)
    with pytest.raises(gradckpt.GradckptError, match=REFUSAL):
        loss.backward()
    model(x).sum().backward()
