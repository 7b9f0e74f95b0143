"""Trains a model with and without gradckpt, and compares everything that can be seen."""

import copy
import itertools

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import gradckpt
from gradckpt.nested import Flattened

FORMS = ("scheduled", "autograd")


def block(width=8, *more):
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(), *more)


class Net(nn.Module):
    """A small residual net. Tests override `merge`, or `forward`, to do something awkward."""

    def __init__(self, *more, depth=3):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.ModuleList(block(8, *copy.deepcopy(more)) for _ in range(depth))
        self.head = nn.Linear(8, 5)

    def merge(self, x, block):
        return x + block(x)

    def features(self, x):
        x = self.stem(x)
        for each in self.blocks:
            x = self.merge(x, each)
        return x

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


def images(batch=4, size=8):
    return torch.randn(batch, 3, size, size)


def tensors_in(value):
    return Flattened(value).tensors


def loss_of(result):
    noise = torch.Generator().manual_seed(0)
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    return sum((y.float() * torch.randn(y.shape, generator=noise, device="cpu").to(y.device)).mean() for y in outputs)


def state_of(model, **more):
    state = {"rng": torch.get_rng_state(), **dict(model.named_buffers()), **dict(model.named_parameters())}
    state |= {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
    state |= {
        f"{name} {index}": tensor for name, value in more.items() for index, tensor in enumerate(tensors_in(value))
    }
    return {name: None if tensor is None else tensor.detach().clone() for name, tensor in state.items()}


def descend(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.01 * parameter.grad
                parameter.grad = None


def step(model, *args, **kwargs):
    result = model(*args, **kwargs)
    loss_of(result).backward()
    inputs = tensors_in((args, kwargs))
    state = state_of(model, output=result, input=inputs, input_grad=[x.grad for x in inputs if x.is_leaf])
    descend(model)
    return state


def assert_same(got, expected, **tolerance):
    torch.testing.assert_close(got, expected, **tolerance or {"rtol": 0, "atol": 0})


def assert_loops_match(build, loop, example=None, tolerance=None, **options):
    """Runs the generator `loop` on the model and on its compiled twin, and compares all that it yields."""
    histories = []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = build()
        if compiled:
            args, kwargs = example() if example else ((images(),), {})
            model = gradckpt.compile(model, args, kwargs, **{"budget": "min", **options})
        torch.manual_seed(1)
        histories.append(list(loop(model)))
    assert histories[0]
    assert_same(histories[1], histories[0], **tolerance or {})
    return model


def assert_trains_like_eager(build, inputs=lambda batch: ((images(batch),), {}), batches=(4, 4), **options):
    def loop(model):
        for batch in batches:
            args, kwargs = inputs(batch)
            yield step(model, *args, **kwargs)

    return assert_loops_match(build, loop, lambda: inputs(batches[0]), **options)


def measured_peak(run):
    """By torch's public profiler, which gradckpt itself does not use."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        run()
    events = sorted(
        (e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def step_memory(model, *args):
    def run():
        sum(tensor.float().mean() for tensor in tensors_in(model(*args)) if tensor.requires_grad).backward()

    run()
    return measured_peak(run)
