"""`gradckpt fit`, checked by training at its answer and at one a tenth larger."""

import copy
import dataclasses
import re
from functools import partial

import pytest
import torch
from test_cli_support import EXAMPLE, NET, workspace  # noqa: F401
from test_profile_support import Net, allocator_peak, classify, images
from torch import nn

import gradckpt
from gradckpt.batches import Batches, largest_batch
from gradckpt.options import Options
from gradckpt.profiling import fit as fitting
from gradckpt.profiling.bench import Bench

# ruff: noqa: F811

MIB = 2**20
OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": partial(torch.optim.SGD, momentum=0.9)}


def fit(model, x, memory, **options):
    return fitting.fit(model, (x,), None, Options.parse("min"), memory=memory, **{"rounds": 1, **options}).answers


def wide():
    """Its weights and their state take as much as its activations."""
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(128, 128), nn.GELU())), nn.Linear(128, 5))


def training_peak(build, example, batch, optimizer, is_compiled):
    """Everything that two steps of a plain training loop allocate, from the weights on."""
    shape = (batch, *example.shape[1:])
    template = gradckpt.compile(build(), torch.randn(shape), budget="min") if is_compiled else build()

    def train():
        model, x = copy.deepcopy(template), torch.randn(shape)
        step = OPTIMIZERS[optimizer](model.parameters(), lr=1e-3)
        for _ in range(2):
            step.zero_grad(set_to_none=False)
            classify(model, x)
            step.step()

    return allocator_peak(train)


@pytest.mark.parametrize(
    ("build", "example", "memory", "optimizer"),
    [(partial(Net, depth=2), images(), 4 * MIB, "sgd"), (wide, torch.randn(1, 128), 2 * MIB, "adam")],
    ids=["activations", "weights"],
)
def test_the_answer_trains_in_that_memory_and_a_tenth_more_does_not(build, example, memory, optimizer):
    eager, compiled = fit(build(), example, memory, optimizer=optimizer)
    assert compiled.batch > eager.batch
    for answer in (eager, compiled):
        peak = partial(training_peak, build, example, optimizer=optimizer, is_compiled=answer is compiled)
        assert answer.run_at == answer.batch and answer.round_seconds
        assert answer.total_bytes == pytest.approx(needed := peak(answer.batch), rel=0.01)
        assert needed <= memory < peak(int(1.1 * answer.batch) + 1)


def test_adams_own_step_counts():
    build, x = partial(nn.Linear, 256, 256), torch.randn(1, 256)
    needed = training_peak(build, x, 2, "adam", is_compiled=False)
    assert fit(build(), x, int(1.01 * needed))[0].batch >= 2
    with pytest.raises(gradckpt.GradckptError, match="optimizer alone"):
        fit(build(), x, int(0.98 * needed))


@pytest.mark.parametrize("error", [1.3, 0.7])
def test_the_measurement_overrules_the_prediction(monkeypatch, error):
    model, x, peaks = nn.Sequential(nn.Linear(8, 64), nn.Tanh()), torch.randn(1, 8), Bench.peaks

    def mismeasured(bench, method):
        found = peaks(bench, method)
        return dataclasses.replace(found, allocated=int(error * found.allocated))

    monkeypatch.setattr(Bench, "peaks", mismeasured)
    for answer in fit(model, x, MIB):
        assert answer.run_at == answer.batch and 0.94 * MIB < answer.total_bytes <= MIB


def test_it_backs_off_where_the_allocator_refuses(monkeypatch):
    model, x, peaks = nn.Sequential(nn.Linear(8, 64), nn.Tanh()), torch.randn(1, 8), Bench.peaks

    def fragmented(bench, method):
        if method.plan.peak > 0.85 * MIB:
            raise torch.OutOfMemoryError
        return peaks(bench, method)

    monkeypatch.setattr(Bench, "peaks", fragmented)
    assert all(0.78 * MIB < answer.step_bytes <= 0.85 * MIB for answer in fit(model, x, MIB))


@pytest.mark.parametrize("operation", ["GET", "FIND"])
def test_it_backs_off_faster_where_cudnn_keeps_finding_no_room(operation, monkeypatch):
    model, x, peaks = nn.Sequential(nn.Linear(8, 64), nn.Tanh()), torch.randn(1, 8), Bench.peaks

    def cramped(bench, method):
        if method.plan.peak > 0.6 * MIB:
            raise RuntimeError(f"{operation} was unable to find an engine to execute this computation")
        return peaks(bench, method)

    monkeypatch.setattr(Bench, "peaks", cramped)
    assert all(0.4 * MIB < answer.step_bytes <= 0.6 * MIB for answer in fit(model, x, MIB))


def test_a_batch_too_slow_to_run_is_predicted_on_the_safe_side(monkeypatch):
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 5)), torch.randn(1, 8)
    monkeypatch.setattr(fitting, "_QUICK_STEP_SECONDS", 1e-3)
    monkeypatch.setattr(fitting, "_SLOW_STEP_SECONDS", 2e-3)
    for predicted, ran in zip(fit(model, x, 16 * MIB), fit(model, x, 16 * MIB, run=True)):
        assert (
            predicted.run_at < predicted.batch / 2 and "not run" in predicted.note and "predicted" in predicted.row()[3]
        )
        assert ran.run_at == ran.batch and 0.9 * ran.batch <= predicted.batch <= ran.batch


def test_slow_steps_do_not_end_a_search_that_is_nearly_there(monkeypatch):
    """At a batch of 2, the weight's gradient makes the memory look full."""
    model, x = nn.Linear(256, 256), torch.randn(1, 256)
    memory = int(3.3 * model.weight.nbytes)
    unhurried = fit(model, x, memory, optimizer="none")[0].batch
    monkeypatch.setattr(fitting, "_QUICK_STEP_SECONDS", 0)
    assert fit(model, x, memory, optimizer="none")[0].batch == unhurried > 10


def test_memory_that_this_machine_lacks_is_never_taken(monkeypatch):
    monkeypatch.setattr(fitting, "free_bytes", lambda device: MIB)
    for answer in fit(nn.Sequential(nn.Linear(8, 64), nn.Tanh()), torch.randn(1, 8), 2**40, run=True):
        assert answer.batch > 10**8 and answer.run_at * 64 * 4 < MIB and "no room" in answer.note


NEEDS = {
    "linear": lambda size: 3 * size,
    "offset": lambda size: 9000 + size,
    "flat, then steep": lambda size: max(9800, 40 * size),
    "curved": lambda size: size**2 / 50,
    "noisy": lambda size: 20 * size * (1 + 0.02 * (size * 7 % 5 - 2) / 2),
    "a plateau just too high": lambda size: 10 * size if size < 300 else max(10_001, size),
    "one sample": lambda size: 6000 * size,
    "none": lambda size: 20000 * size,
}


@pytest.mark.parametrize("shape", NEEDS)
def test_the_search_is_close_and_brief(shape):
    need, asked = NEEDS[shape], []
    found = largest_batch(lambda size: asked.append(size) or need(size), 10_000, {2: need(2)}, lambda: 10**6)
    best = max((size for size in range(1, 10_000) if need(size) <= 10_000), default=0)
    assert 0.94 * best <= found <= best and len(asked) <= 16 and (not found or need(found) <= 10_000)


def test_only_the_batch_is_resized():
    x, table = images(2).contiguous(memory_format=torch.channels_last).requires_grad_(), torch.randn(7)
    tokens = torch.tensor([[5], [9]])
    (bigger, scale), kwargs = Batches((x, 0.5), {"tokens": tokens, "table": table}).of_size(5)
    assert bigger.shape == (5, 3, 16, 16) and bigger.is_contiguous(memory_format=torch.channels_last)
    assert bigger.requires_grad and bigger.is_leaf and scale == 0.5 and kwargs["table"] is table
    assert kwargs["tokens"].flatten().tolist() == [5, 9, 5, 9, 5]


def test_the_command(workspace):
    workspace.write("model.py", NET, EXAMPLE)
    command = ["fit", "model.py", "--arg", "depth=1", "--rounds", "1", "--memory"]
    out = workspace.succeeds(*command, "1MiB", "--optimizer", "sgd").out
    batch = re.search(r"gradckpt:min +(\d+) .* measured", out)[1]
    assert "SGD's momentum" in out and f"--budget min and a batch of {batch}." in out
    assert re.search(r"eager +none", workspace.succeeds(*command, "30KiB").out)
    assert "optimizer alone" in workspace.refuses(*command, "1KiB")
    assert "adam or sgd" in workspace.refuses(*command, "1MiB", "--optimizer", "lion")
