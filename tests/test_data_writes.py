"""Changes through `.data`, which autograd's version check does not see."""

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from training import FORMS, assert_loops_match, descend, loss_of, state_of

import gradckpt

both_forms = pytest.mark.parametrize("backward", FORMS)
# Autograd saves a convolution's weight itself, and a view of a linear layer's.
LAYERS = {"conv": lambda: nn.Conv1d(8, 8, 3, padding=1), "linear": lambda: nn.Linear(16, 16)}
both_layers = pytest.mark.parametrize("layer", LAYERS)
REFUSAL = "(?s)through `.data` between forward and backward.*hint: call backward before"


class Stack(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList(LAYERS[layer]() for _ in range(5)), call
        for each in self.layers:
            each.weight.org = each.weight.data.clone()

    def forward(self, x):
        for each in self.layers:
            x = self.call(each, x).sin().tanh()
        return x


def batch():
    return torch.randn(64, 8, 16)


def check(build, loop, **options):
    return assert_loops_match(build, loop, lambda: ((batch(),), {}), **options)


def two_forwards(model):
    for _ in range(2):
        (loss_of(model(batch())) + loss_of(model(batch()))).backward()
        yield state_of(model)
        descend(model)


def scale(weight):
    weight.data.mul_(0.9)


def scale_a_part(weight):
    weight.data.chunk(2)[1][1:].mul_(0.9)


def scale_a_list(weight):
    torch._foreach_mul_([weight.data], 0.9)


def repoint(weight):
    weight.data = weight.data * 0.9


def binarise(weight):
    weight.data = (weight.org + 0.1 * torch.randn_like(weight.org)).sign() / 8


def before(change):
    return lambda layer, x: (change(layer.weight), layer(x))[1]


def after(change):
    return lambda layer, x: (layer(x), change(layer.weight))[0]


def swapped(layer, x):
    original = layer.weight.data
    layer.weight.data = original.sign() / 8
    x = layer(x)
    layer.weight.data = original
    return x


CALLS = {
    **{
        f"{change.__name__} before": before(change) for change in (scale, scale_a_part, scale_a_list, repoint, binarise)
    },
    **{f"{change.__name__} after": after(change) for change in (scale, repoint)},
    "swapped": swapped,
}


@both_forms
@both_layers
@pytest.mark.parametrize("call", CALLS)
def test_two_forwards_that_change_a_weight(call, layer, backward):
    check(lambda: Stack(layer, CALLS[call]), two_forwards, backward=backward)


@both_forms
def test_a_frozen_batch_norm_that_trains_before_backward(backward):
    def loop(model):
        loss = loss_of(model.eval()(batch()))
        with torch.no_grad():
            model.train()(batch() + 3)
        loss.backward()
        yield state_of(model)

    def build():
        return nn.Sequential(*(m for _ in range(4) for m in (LAYERS["conv"](), nn.BatchNorm1d(8), nn.Tanh()))).eval()

    check(build, loop, backward=backward)


def changing_in_between(change):
    def loop(model, layers=None):
        loss = loss_of(model(batch()))
        for layer in layers or model.layers:
            change(layer.weight)
        loss.backward()
        yield state_of(model)

    return loop


def repoint_one_element(weight):
    weight.data = weight.data.clone()
    weight.data.view(-1)[-1] = 1


def clip_one_element(weight):
    weight.data.clamp_(max=weight.data.flatten().topk(2).values[1])


def flip_two_signs(weight):
    weight.data.view(-1)[[-1, -3]] *= -1


@both_forms
@both_layers
@pytest.mark.parametrize("change", [scale, repoint, repoint_one_element, clip_one_element, flip_two_signs])
def test_a_loop_that_changes_a_weight_before_backward_is_refused(change, layer, backward):
    with pytest.raises(gradckpt.GradckptError, match=REFUSAL):
        check(lambda: Stack(layer), changing_in_between(change), backward=backward)


@both_layers
def test_with_no_replays_a_loop_may_overwrite_a_weight_as_in_eager(layer):
    check(lambda: Stack(layer), changing_in_between(scale), budget="200%")


@both_forms
def test_a_loop_may_overwrite_a_weight_that_no_replay_reads(backward):
    def loop(model):
        loss = loss_of(model(batch()))
        scale(model[1].weight)
        loss.backward()
        yield state_of(model)

    fast = check(lambda: nn.Sequential(Stack("conv"), nn.Linear(16, 1)), loop, backward=backward, budget="70%")
    with pytest.raises(gradckpt.GradckptError, match=REFUSAL):
        list(changing_in_between(scale)(fast, fast[0].layers))


@both_forms
def test_a_change_between_two_backwards_is_refused(backward):
    model = gradckpt.compile(Stack("conv"), (batch(),), budget="min", backward=backward)
    loss = loss_of(model(batch()))
    loss.backward(retain_graph=True)
    clip_one_element(model.layers[0].weight)
    with pytest.raises(gradckpt.GradckptError, match=REFUSAL):
        loss.backward()


@both_forms
def test_a_loop_that_repoints_a_weight_that_forward_overwrites_is_refused(backward):
    with pytest.raises(gradckpt.GradckptError, match=REFUSAL):
        check(lambda: Stack("conv", before(scale)), changing_in_between(repoint), backward=backward)


@both_forms
def test_a_loop_may_overwrite_a_weight_that_forward_overwrites(backward):
    check(lambda: Stack("conv", before(scale)), changing_in_between(scale), backward=backward)


def test_a_loop_may_free_a_weight_that_backward_does_not_read():
    def loop(model):
        loss = loss_of(model(batch()))
        model.bias.untyped_storage().resize_(0)
        yield torch.autograd.grad(loss, model.weight)

    check(LAYERS["linear"], loop)


@both_forms
def test_a_loop_may_move_a_weight_before_backward(backward):
    def move(weight):
        weight.data = weight.data.clone()

    check(lambda: Stack("linear"), changing_in_between(move), backward=backward)


@both_forms
def test_overwriting_what_forward_repointed_a_weight_to_is_refused(backward):
    with pytest.raises(gradckpt.GradckptError, match=REFUSAL):
        check(lambda: Stack("linear", before(binarise)), changing_in_between(scale), backward=backward)


@pytest.mark.parametrize("change", [scale, repoint])
def test_two_forwards_that_change_a_weight_of_the_models_own_checkpoint_are_refused(change):
    def call(layer, x):
        change(layer.weight)
        return torch.utils.checkpoint.checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)

    with pytest.raises(gradckpt.GradckptError, match=REFUSAL):
        check(lambda: Stack("conv", call), two_forwards)


@both_forms
def test_a_nan_is_no_change(backward):
    model = gradckpt.compile(Stack("linear"), (batch(),), budget="min", backward=backward)
    loss_of(model(batch().fill_(torch.nan))).backward()
    assert model.layers[0].weight.grad.isnan().all()
