"""Python state that forward reads or writes is followed, or the model is refused. It is never frozen."""

import argparse
import collections
import contextvars
import dataclasses
import functools
import sys
import threading
import types
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from training import FORMS, assert_loops_match, loss_of, state_of, step

import gradckpt
from gradckpt.runtime import original_of

SCALE = 1.0


class Scaled(nn.Module):
    factor = 1.0

    def __init__(self, middle):
        super().__init__()
        self.first, self.second, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), middle

    def forward(self, x, *more):
        return self.second(self.middle(self, self.first(x).tanh(), *more))


def rows(batch=4):
    return torch.randn(batch, 8)


def check(build, loop, *more, **options):
    return assert_loops_match(build, loop, lambda: ((rows(), *more), {}), **{"budget": "1GiB", **options})


@dataclasses.dataclass
class Config:
    value: float = 1.0

    def get(self):
        return self.value


@dataclasses.dataclass(slots=True)
class SlottedConfig:
    value: float = 1.0


@functools.cache
def settings():
    return Config()


def from_an_import(model):
    from made_up_settings import value

    return value


def places():
    """For each place: how forward reads it, and how the loop sets it."""
    config, slotted, table, array, local = Config(), SlottedConfig(), {"value": 1.0}, numpy.ones(2), threading.local()
    namespace, variable, closed = argparse.Namespace(value_1=1.0), contextvars.ContextVar("value", default=1.0), 1.0
    proxy, reference = weakref.proxy(config), weakref.ref(config)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    module = sys.modules["made_up_settings"] = types.ModuleType("made_up_settings")
    module.__file__ = __file__

    def set_closed(model, value):
        nonlocal closed
        closed = value

    def setter(owner, name="value"):
        return lambda model, value: setattr(owner, name, value)

    return {
        "global": (lambda model: SCALE, lambda model, value: globals().update(SCALE=value)),
        "closure": (lambda model: closed, set_closed),
        "dict": (lambda model: table["value"], lambda model, value: table.update(value=value)),
        "array": (lambda model: float(array[1]), lambda model, value: array.fill(value)),
        "object": (lambda model: config.value, setter(config)),
        "slots": (lambda model: slotted.value, setter(slotted)),
        "proxy": (lambda model: proxy.value, setter(config)),
        "weak reference": (lambda model: reference().value, setter(config)),
        "getattr": (lambda model: getattr(namespace, f"value_{len(table)}"), setter(namespace, "value_1")),
        "asdict": (lambda model: sum(dataclasses.asdict(config).values()), setter(config)),
        "thread-local": (lambda model: local.value, setter(local)),
        "context variable": (lambda model: variable.get(), lambda model, value: variable.set(value)),
        "cached function": (lambda model: settings().value, setter(settings())),
        "import": (from_an_import, setter(module)),
        "optimizer": (lambda m: optimizer.param_groups[0]["lr"], lambda m, lr: optimizer.param_groups[0].update(lr=lr)),
        "class": (lambda model: model.factor, lambda model, value: setattr(type(model), "factor", value)),
        "shadowed class": (
            lambda model: model.factor,
            lambda m, value: value > 1 and setattr(type(m), "factor", value),
        ),
        "parameter": (lambda model: model.first.weight.gain, lambda m, value: setattr(m.first.weight, "gain", value)),
    }


@pytest.mark.parametrize("place", places())
def test_a_value_that_forward_reads_is_followed(place):
    get, put = places()[place]

    def build():
        model = type("Subclass", (Scaled,), {})(lambda model, x: x * get(model))
        put(model, 1.0)
        return model

    def loop(model):
        for value in (1.0, 2.0, 3.0):
            put(original_of(model), value)
            yield step(model, rows())

    check(build, loop)


def test_modules_and_methods_given_as_arguments_are_followed():
    dropout, config = nn.Dropout(), Config()

    def loop(model):
        for training, config.value in [(True, 1.0), (False, 1.0), (False, 2.0)]:
            yield step(model, rows(), dropout.train(training), config.get)

    check(lambda: Scaled(lambda model, x, drop, get: drop(x) * get()), loop, dropout, config.get)


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("hook", [nn.utils.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)])
def test_a_hook_that_sets_the_first_layers_weight(hook, backward):
    def build():
        model = Scaled(lambda model, x: x)
        hook(model.first)
        return model

    def loop(model):
        for _ in range(3):
            yield step(model, rows())

    check(build, loop, backward=backward)


def test_writing_the_value_that_is_already_there():
    def middle(model, x):
        model.extra = x.square().mean() if model.on else None
        return x

    def loop(model):
        for model.on in (False, True, False):
            yield step(model, rows()), torch.tensor(model.extra is None)

    def build():
        model = Scaled(middle)
        model.on, model.extra = False, None
        return model

    check(build, loop)


def test_flags_that_forward_sets():
    def middle(model, x):
        model.dropout.eval()
        doubled, model.is_first = 2 * x if model.is_first else x, False
        return model.dropout(doubled)

    def build():
        model = Scaled(middle)
        model.dropout, model.is_first = nn.Dropout(), True
        return model

    def loop(model):
        for _ in range(3):
            yield step(model.train(), rows()), torch.tensor([model.dropout.training, model.is_first])

    check(build, loop)


def in_a_deque(model, x):
    model.window.append(x.detach().mean())
    return x


def in_a_list(model, x):
    model.window = [*model.window, x.detach().mean()][-2:]
    return x


@pytest.mark.parametrize("middle", [in_a_deque, in_a_list])
def test_a_rolling_history(middle):
    def build():
        model = Scaled(middle)
        model.window = collections.deque(maxlen=2)
        return model

    def loop(model):
        for batch in (4, 4, 4, 3, 3, 4):
            yield step(model, rows(batch)), list(model.window)

    check(build, loop)


def test_a_cached_helper_that_builds_a_tensor():
    @functools.lru_cache
    def mask(size):
        return torch.ones(size, 8).tril()

    def loop(model):
        for batch in (4, 3, 3):
            yield step(model, rows(batch)), mask(batch)
        mask.cache_clear()

    check(lambda: Scaled(lambda model, x: x * mask(len(x))), loop)


class Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -Reversal.strength * grad


def test_a_value_that_backward_reads_is_followed_or_refused():
    def loop(model, late=False):
        for strength in (1.0, 2.0):
            Reversal.strength = 1.0 if late else strength
            loss = loss_of(model(rows()))
            Reversal.strength = strength
            loss.backward()
            yield state_of(model)

    def build():
        return Scaled(lambda model, x: Reversal.apply(x))

    check(build, loop)
    check(build, functools.partial(loop, late=True), backward="autograd")
    with pytest.raises(gradckpt.GradckptError, match="between forward and backward"):
        check(build, functools.partial(loop, late=True))


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (lambda model, x: model.second.requires_grad_(False) and x, "changes requires_grad of `second.weight`"),
        (lambda model, x: x if model.first.bias.grad is None else x * model.first.bias.grad, r"parameter's \.grad"),
        (torch.jit.script(nn.Bilinear(8, 8, 8)), "`middle` is TorchScript"),
    ],
)
def test_what_cannot_be_followed_is_refused(middle, cause):
    model = Scaled(middle)
    with pytest.raises(gradckpt.GradckptError, match=cause):
        gradckpt.compile(model, (rows(),))
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


State = collections.namedtuple("State", "hidden cell")


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("pack", [lambda *state: state, State, lambda hidden, cell: (hidden, (cell, "note"))])
def test_state_in_a_tuple_is_not_traced_again_at_each_step(pack, backward, traces):
    def middle(model, x):
        state = tensors_in(model.state)
        hidden, cell = model.cell(x, state if state and len(state[0]) == len(x) else None)
        model.state = pack(hidden.detach(), cell.detach())
        return hidden

    def tensors_in(state):
        return state and (state[0], state[1] if torch.is_tensor(state[1]) else state[1][0])

    def build():
        model = Scaled(middle)
        model.cell, model.state = nn.LSTMCell(8, 8), None
        return model

    def loop(model):
        for index, batch in enumerate([4] * 6 + [3] * 4 + [4] * 2):
            model.state = None if index == 3 else model.state
            yield step(model, rows(batch)), tensors_in(model.state)

    check(build, loop, backward=backward)
    assert len(traces) <= 5


def test_the_shapes_in_a_list_that_forward_replaces_are_followed():
    def middle(model, x):
        doubled, model.last = 2 * x if len(model.last[0]) == len(x) else x, [x.detach()]
        return doubled

    def build():
        model = Scaled(middle)
        model.last = [rows(3)]
        return model

    check(build, lambda model: (step(model, rows()) for _ in range(2)))


@pytest.mark.parametrize("backward", FORMS)
def test_parameters_in_a_tuple(backward):
    def middle(model, x):
        (weight, (bias, gain)), (extra,) = model.tied, model.unregistered
        return gain * nn.functional.linear(x, weight, bias) + extra

    def build():
        model = Scaled(middle)
        model.tied, model.unregistered = (model.first.weight, (model.second.bias, 2.0)), (nn.Parameter(rows(1)),)
        return model

    def loop(model):
        for tied in (model.tied, (model.second.weight, model.tied[1]), (model.first.weight, (model.first.bias, 3.0))):
            model.tied = tied
            yield step(model, rows()), model.unregistered[0].grad.clone()
            assert model.tied is tied

    check(build, loop, backward=backward)


def test_an_input_that_is_also_one_of_the_models_tensors():
    def loop(model):
        for other in (model.first.bias, torch.randn(8, requires_grad=True), model.second.bias):
            yield step(model, rows(), other)

    check(lambda: Scaled(lambda model, x, other: x * other), loop, torch.randn(8, requires_grad=True))
