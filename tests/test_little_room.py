"""Compiling on a device that has room for the plan, and little more."""

import pytest
import torch
from torch import nn
from training import FORMS, Net, images, measured_peak, step_memory

import gradckpt
from gradckpt.compiler import compile_source
from gradckpt.planner import Planner
from gradckpt.runtime.kernel import Kernel
from gradckpt.verify import verify_file

ROOM = 8 * 2**20  # at a batch of 32 and 32x32, for eight of Net's activations


@pytest.fixture
def little_room(monkeypatch):
    for module in ("scaled", "compare"):
        monkeypatch.setattr(f"gradckpt.verify.{module}.free_bytes", lambda device: ROOM)


@pytest.mark.parametrize("backward", FORMS)
def test_the_plan_is_compared_at_a_smaller_batch_and_measured_at_full_size(backward, little_room):
    x = images(32, 32)
    compilation = compile_source(Net(depth=8), (x,), budget="55%", backward=backward)
    assert 2 <= compilation.verdict.batch < 32
    assert f"at a batch of {compilation.verdict.batch}: outputs" in str(compilation.verdict)
    assert step_memory(compilation.module(), x) == pytest.approx(compilation.verdict.peak, rel=0.01)


def test_wrong_code_is_caught_at_the_smaller_batch(little_room, monkeypatch):
    emit = Planner.emit
    monkeypatch.setattr(Planner, "emit", lambda *args: emit(*args).replace("1e-05", "1e-03"))
    with pytest.raises(gradckpt.GradckptError, match="differs from the original's"):
        gradckpt.compile(Net(depth=8), (images(32, 32),), budget="55%")


class BranchesOnTheBatch(Net):
    def merge(self, x, block):
        return x + block(x) if len(x) > 16 else block(x)


class NeedsItsBatch(Net):
    def forward(self, x):
        return super().forward(x).view(32, 5)


@pytest.mark.parametrize("kind", [BranchesOnTheBatch, NeedsItsBatch])
def test_a_model_that_is_another_at_a_smaller_batch_is_compared_at_full_size(kind, little_room):
    assert not compile_source(kind(depth=8), (images(32, 32),), budget="55%").verdict.batch


class MixesSamples(Net):
    def forward(self, x, partners):
        return super().forward(x + x[partners])


def test_inputs_that_index_the_batch_are_compared_at_full_size(little_room):
    inputs = images(32, 32), torch.arange(32).flip(0)
    assert not compile_source(MixesSamples(depth=8), inputs, budget="55%").verdict.batch


def test_the_original_keeps_less_at_a_time_where_there_is_less_room(monkeypatch):
    model, x = nn.Sequential(*(nn.Tanh() if i % 2 else nn.Linear(64, 64) for i in range(240))), torch.randn(1, 4096, 64)
    compilation = compile_source(model, (x,), budget="10%")

    def peak():
        return measured_peak(lambda: verify_file(compilation.checkpointed, model, (x,)))

    with_room = peak()
    monkeypatch.setattr("gradckpt.verify.compare.free_bytes", lambda device: 0)
    assert peak() < 0.9 * with_room


def test_a_kernel_that_runs_out_of_memory_is_left_out_this_time_only(monkeypatch, tmp_path):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    def leanest():
        return compile_source(Net(depth=2), (images(16, 32),), budget="min").source

    monkeypatch.setenv("GRADCKPT_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(Kernel, "_by_tiles", exhausted)
        assert "tiles=" not in leanest()
    assert "tiles=" in leanest()
