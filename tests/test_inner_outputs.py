"""The gradient of an output that other outputs are computed from is eager's, or an error. It is never partial."""

import threading

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.utils.flop_counter import FlopCounterMode
from training import FORMS, assert_loops_match, loss_of, state_of

import gradckpt
from gradckpt import torch_private
from gradckpt.runtime import Step


class Chain(nn.Module):
    """`last` comes from `middle`, and that from `first`. No gradient flows from `apart` to any of them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        first = self.layers[0](x).tanh()
        middle = self.layers[1](first).tanh()
        last = self.layers[2](middle)
        apart = self.layers[3](first.detach())
        return {"last": last, "first": first, "middle": middle, "apart": apart, "top": (last + apart).argmax(1)}


def rows():
    return torch.randn(4, 8)


def check(loop, build=Chain, example=rows, **options):
    return assert_loops_match(build, loop, lambda: ((example(),), {}), **options)


def check_right_or_refused(loop, asker, **options):
    check(loop, backward="autograd", **options)
    with pytest.raises(gradckpt.GradckptError, match=f'(?s){asker}.*backward="autograd"'):
        check(loop, **options)


def by_grad(model, loss, outputs):
    return torch.autograd.grad(loss, outputs.pop(), allow_unused=True)


def by_grad_with_parameters(model, loss, outputs):
    return torch.autograd.grad(loss, [*model.parameters(), outputs.pop()], allow_unused=True)


def by_edge(model, loss, outputs):
    return torch.autograd.grad(loss, [get_gradient_edge(outputs.pop()), *model.parameters()], allow_unused=True)


def by_inputs(model, loss, outputs):
    loss.backward(inputs=[*outputs, *model.parameters()])
    return outputs[0].grad


def by_retaining(model, loss, outputs):
    outputs[0].retain_grad()
    loss.backward()
    return outputs[0].grad


def by_hook(register):
    def ask(model, loss, outputs):
        seen = []
        register(outputs.pop(), seen.append)  # nothing holds the output any longer
        loss.backward()
        return seen

    return ask


ASKERS = {
    "grad": (by_grad, "autograd.grad"),
    "grad with parameters": (by_grad_with_parameters, "autograd.grad"),
    "edge": (by_edge, "autograd.grad"),
    "inputs": (by_inputs, "inputs="),
    "retain_grad": (by_retaining, "retain_grad"),
    "hook": (by_hook(torch.Tensor.register_hook), "hook"),
    "node hook": (by_hook(lambda output, hook: output.grad_fn.register_prehook(hook)), "hook"),
    "multi-grad hook": (by_hook(lambda output, hook: register_multi_grad_hook([output], hook)), "hook"),
}


def asking(asker, wanted, used):
    def loop(model):
        result = model(rows())
        loss, outputs = loss_of([result[name] for name in used]), [result[wanted]]
        del result
        yield ASKERS[asker][0](model, loss, outputs), state_of(model)

    return loop


@pytest.mark.parametrize("asker", ASKERS)
@pytest.mark.parametrize("used", [("first", "last"), ("last",), ("middle",)], ids="+".join)
def test_a_gradient_that_comes_through_other_outputs(asker, used):
    check_right_or_refused(asking(asker, "first", used), ASKERS[asker][1])


@pytest.mark.parametrize("asker", ASKERS)
@pytest.mark.parametrize(("wanted", "used"), [("first", ("first", "apart")), ("last", ("first", "middle", "last"))])
def test_a_gradient_that_comes_from_the_loss_alone(asker, wanted, used):
    check(asking(asker, wanted, used))


@pytest.mark.parametrize("wanted", ["first", "last"])
def test_a_hook_on_an_output_that_backward_does_not_reach_is_not_called(wanted):
    check(asking("hook", wanted, ["apart"]))


def test_what_needs_no_inner_gradient_is_not_refused():
    def loop(model):
        result = model(rows())
        result["first"].register_hook(print).remove()
        yield torch.autograd.grad(loss_of(result), list(model.parameters()))
        with FlopCounterMode(display=False):  # it hooks every output
            loss_of(model(rows())).backward()
        yield state_of(model)

    check(loop)


def test_features_that_a_forward_hook_collects():
    def loop(model):
        features = []
        model[1].register_forward_hook(lambda module, args, out: features.append(out))
        yield by_grad_with_parameters(model, loss_of([model(rows()), features]), features)

    check_right_or_refused(loop, "grad", build=lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("through_a_view", [False, True])
def test_an_input_that_the_model_changes_in_place(through_a_view, backward):
    def hidden():
        return rows().requires_grad_() * 2

    def loop(model):
        x = hidden()
        result = model(x[:] if through_a_view else x)
        yield by_grad_with_parameters(model, loss_of([result, x]), [x])

    def build():
        return nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(8, 8))

    with pytest.raises(gradckpt.GradckptError, match="inplace=False"):
        check(loop, build, hidden, backward=backward)


def test_the_request_is_found_from_another_thread_as_on_a_gpu(monkeypatch):
    is_requested = torch_private.is_requested

    def from_another_thread(edge):
        answers = []
        thread = threading.Thread(target=lambda: answers.append(is_requested(edge)))
        thread.start()
        thread.join()
        return answers[0]

    monkeypatch.setattr(torch.autograd, "_is_checkpoint_valid", lambda: False)  # it is per thread
    monkeypatch.setattr(torch_private, "is_requested", from_another_thread)
    check(asking("grad with parameters", "last", ["first", "last"]))
    check_right_or_refused(asking("grad with parameters", "first", ["first", "last"]), "autograd.grad")


def test_a_file_that_lists_its_inner_outputs_still_runs(monkeypatch):
    outputs = Step.outputs
    monkeypatch.setattr(Step, "outputs", lambda step, **options: outputs(step, **options, inner=[1, 2]))
    check(asking("hook", "last", ["first", "last"]))
