"""Training loops as people have them, each against eager."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from training import (
    FORMS,
    Net,
    assert_loops_match,
    assert_same,
    descend,
    images,
    loss_of,
    state_of,
    step,
    step_memory,
)

import gradckpt

both_forms = pytest.mark.parametrize("backward", FORMS)
ROUNDING = {"rtol": 1e-4, "atol": 1e-6}


def with_dropout():
    return Net(nn.Dropout(0.3))


def live_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_meta)
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


@both_forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_scaling_accumulation_and_clipping(dtype, backward):
    def loop(model):
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, enabled=dtype is torch.float16, backoff_factor=2**-8)
        for _ in range(3):
            for _ in range(2):
                with torch.autocast("cpu", dtype):
                    loss = loss_of(model(images()))
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield state_of(model, scale=torch.tensor(scaler.get_scale()))

    assert_loops_match(with_dropout, loop, backward=backward)


def swap_head(model):
    model.head = nn.Linear(8, 3)


def double_output(model):
    model.blocks[1].register_forward_hook(lambda module, args, out: 2 * out)


CHANGES = {
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "double": lambda model: model.to(torch.float64),
    "freeze": lambda model: model.blocks[:2].requires_grad_(False),
    "swap_head": swap_head,
    "dropout_rate": lambda model: setattr(model.blocks[0][3], "p", 0.6),
    "momentum": lambda model: setattr(model.blocks[0][1], "momentum", 0.5),
    "eval": lambda model: model.eval(),
    "one_layer_eval": lambda model: model.blocks[1][1].eval(),
    "inner_hook": double_output,
    "root_hook": lambda model: model.register_forward_pre_hook(lambda module, args: (args[0] * 2,)),
    "parameter_hook": lambda model: model.stem.weight.register_hook(lambda grad: grad * 3),
    "new_block": lambda model: model.blocks.insert(1, nn.Tanh()),
    "new_parameter": lambda model: setattr(model.stem, "bias", nn.Parameter(torch.ones(8))),
    "patched_forward": lambda model: setattr(model.blocks[0], "forward", torch.sin),
}


@both_forms
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_run(change, backward):
    def loop(model):
        yield step(model, images())
        CHANGES[change](model)
        for _ in range(2):
            yield step(model, images().to(model.stem.weight.dtype))
        model.train().requires_grad_(True)
        yield step(model, images().to(model.stem.weight.dtype))

    assert_loops_match(with_dropout, loop, backward=backward, budget="100%" if backward == "scheduled" else "min")


def test_a_global_hook_and_a_backward_hook():
    def loop(model):
        with nn.modules.module.register_module_forward_hook(
            lambda m, args, out: out + 1 if type(m) is nn.ReLU else None
        ):
            yield step(model, images())
        yield step(model, images())
        model.blocks[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 0.5,))
        yield step(model, images())

    assert_loops_match(Net, loop)


def test_a_backward_hook_that_records_is_refused():
    fast, seen = gradckpt.compile(Net(), (images(),)), []
    fast.blocks[1].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    with pytest.raises(gradckpt.GradckptError, match="backward changes the Python value `seen`"):
        fast(images())
    assert not seen


@both_forms
def test_hooks_that_collect_features_get_real_tensors_on_every_step(backward, traces):
    def loop(model):
        latest, shapes = {}, []
        model.blocks[0].register_forward_hook(lambda module, args, out: latest.update(first=out))
        model.blocks[1].register_forward_hook(lambda module, args, out: shapes.append(len(out)))
        for _ in range(5):
            (loss_of(model(images())) + latest["first"].square().mean()).backward()
            yield state_of(model, features=latest, shapes=torch.tensor(shapes))

    assert_loops_match(Net, loop, backward=backward)
    assert len(traces) <= 2


@both_forms
def test_evaluation_between_steps(backward, searches):
    def loop(model):
        for quiet in (torch.no_grad, torch.inference_mode):
            yield step(model.train(), images())
            with quiet():
                yield model.eval()(images()), model.train()(images())

    assert_loops_match(with_dropout, loop, backward=backward)
    assert len(searches) == 1


def test_is_a_drop_in():
    model = Net()
    model.num_classes = 5
    fast = gradckpt.compile(model, (images(),))
    assert list(fast.state_dict()) == list(model.state_dict())
    for listing in (nn.Module.named_parameters, nn.Module.named_buffers, nn.Module.named_children):
        assert [(name, id(each)) for name, each in listing(fast)] == [(name, id(each)) for name, each in listing(model)]
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert (fast.num_classes, fast.features.__self__) == (5, model)
    fast.note = "set on the wrapper"
    assert model.note == fast.note
    assert fast.eval() is fast
    assert not model.training
    assert model.train() and fast.training
    assert fast(x=images()).shape == (4, 5)
    assert list(nn.Sequential(fast).state_dict()) == list(nn.Sequential(model).state_dict())


def test_state_dicts_load_in_both_directions():
    def loop(model):
        yield step(model, images())
        other = Net()
        model.load_state_dict(other.state_dict())
        yield step(model, images())
        other.load_state_dict(model.state_dict())
        yield step(other, images())
        model.load_state_dict(Net().state_dict(), assign=True)
        yield step(model, images())

    assert_loops_match(Net, loop)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@both_forms
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save]
)
def test_a_copy_is_independent_and_needs_no_search(duplicate, backward, searches):
    def loop(model):
        yield step(model, images())
        twin = duplicate(model)
        assert type(twin).__name__ == type(model).__name__
        yield step(twin, images()), state_of(model)

    assert_loops_match(Net, loop, backward=backward)
    assert len(searches) == 1


def test_an_exponential_moving_average():
    def loop(model):
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn())
        for _ in range(2):
            step(model, images())
            average.update_parameters(model)
        yield state_of(average)

    assert_loops_match(Net, loop)


@both_forms
def test_new_sizes_reuse_the_plan(backward, searches):
    def loop(model):
        for batch, size in [(4, 16), (3, 16), (9, 12), (2, 7), (4, 16)]:
            yield step(model, images(batch, size))

    assert_loops_match(with_dropout, loop, lambda: ((images(4, 16),), {}), backward=backward)
    assert len(searches) == 1


def test_memory_is_bounded_over_two_hundred_shapes(searches):
    fast = gradckpt.compile(Net(depth=1), (images(),), budget="min")
    counts = []
    for index in range(200):
        step(fast, images(2 + index % 10, 4 + index // 10))
        if index in (99, 199):
            counts.append((live_bytes(), len(gc.get_objects())))
    assert len(searches) == 1
    assert counts[1][0] <= counts[0][0]
    assert counts[1][1] - counts[0][1] < 5000


def test_specialising_does_not_hold_on_to_the_batch():
    fast, x = gradckpt.compile(Net(), (images(),)), images(3)
    batch = weakref.ref(x)
    gc.disable()
    try:
        fast(x).sum().backward()
        del x
        assert batch() is None
    finally:
        gc.enable()


def test_a_budget_in_bytes_holds_for_a_larger_batch():
    budget = int(0.8 * step_memory(Net(depth=6), images(32, 16)))
    fast = gradckpt.compile(Net(depth=6), (images(32, 16),), budget=budget)
    assert step_memory(fast, images(48, 16)) <= budget
    with pytest.raises(gradckpt.GradckptError, match="no plan found"):
        fast(images(512, 16))


@both_forms
def test_retain_graph_and_a_jacobian(backward):
    def loop(model):
        x = images().requires_grad_()
        result = model(x)
        yield [torch.autograd.grad(result[0, index], x, retain_graph=True) for index in range(5)]
        yield torch.autograd.grad(result.sum(), model.head.weight, retain_graph=True)
        loss_of(result).backward()
        yield state_of(model, x=x.grad)
        with pytest.raises(RuntimeError, match="second time"):
            loss_of(result).backward()

    assert_loops_match(with_dropout, loop, lambda: ((images().requires_grad_(),), {}), backward=backward)


def test_a_gradient_penalty_works_in_the_autograd_form_which_the_error_names():
    def loop(model):
        x = images().requires_grad_()
        (gradient,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
        gradient.square().sum().backward()
        yield state_of(model)

    assert_loops_match(with_dropout, loop, backward="autograd")
    with pytest.raises(gradckpt.GradckptError, match='backward="autograd"'):
        assert_loops_match(with_dropout, loop)


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(8, 5)

    def forward(self, x):
        pooled = self.features(x).mean((2, 3))
        # Its derivative is infinite, so zeros in the place of its gradient would give NaN.
        return self.head(pooled), self.other(pooled).relu().mul(0).sqrt(), pooled


@both_forms
def test_an_output_that_the_loss_ignores(backward):
    def loop(model):
        for index in (0, 2):
            loss_of(model(images())[index]).backward()
            yield state_of(model)
            assert model.other.weight.grad is None
            descend(model)

    assert_loops_match(TwoHeads, loop, backward=backward)


@both_forms
def test_two_forwards_before_one_backward(backward):
    def loop(model):
        (loss_of(model(images())) + loss_of(model(images(3)))).backward()
        yield state_of(model)

    assert_loops_match(with_dropout, loop, backward=backward)


@pytest.mark.parametrize("budget", ["min", "1GiB"])
@pytest.mark.parametrize("change", [lambda data: data.clamp_(-0.05, 0.05), lambda data: data[:4].mul_(0.9)])
def test_two_forwards_that_change_a_weights_data_in_the_autograd_form(change, budget):
    class Constrained(Net):
        def merge(self, x, block):
            change(block[0].weight.data)
            return x + block(x)

    def loop(model):
        (loss_of(model(images())) + loss_of(model(images()))).backward()
        yield state_of(model)

    assert_loops_match(Constrained, loop, backward="autograd", budget=budget)


def test_changing_a_detached_weight_between_forward_and_backward_is_still_autograds_error():
    class Constrained(Net):
        def merge(self, x, block):
            block[0].weight.detach().clamp_(-0.05, 0.05)
            return x + block(x)

    for model in (Constrained(), gradckpt.compile(Constrained(), (images(),), budget="1GiB", backward="autograd")):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            (model(images()) + model(images())).sum().backward()


class EndsInTanh(Net):
    def forward(self, x):
        return super().forward(x).tanh()


@both_forms
@pytest.mark.parametrize("victim", ["input", "weight", "output"])
def test_changing_a_needed_tensor_in_place_is_autograds_error(victim, backward):
    for model in (EndsInTanh(), gradckpt.compile(EndsInTanh(), (images(),), budget="min", backward=backward)):
        x = images()
        result = model(x)
        with torch.no_grad():
            {"input": x, "weight": model.blocks[0][0].weight, "output": result}[victim].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@both_forms
def test_the_callers_tensors_are_never_overwritten(backward):
    class Features(Net):
        def forward(self, x):
            return self.features(x.relu()).relu()

    def loop(model):
        x, gradient = images().requires_grad_(), torch.randn(4, 8, 8, 8)
        result = model(x)
        result.backward(gradient)
        yield state_of(model, ours=(x, gradient, result, x.grad))

    assert_loops_match(Features, loop, backward=backward)


@pytest.mark.parametrize("loss", [torch.sum, lambda result: (result.transpose(1, 3) * torch.arange(8)).sum()])
def test_a_gradient_that_arrives_expanded_or_transposed(loss):
    class Features(Net):
        def forward(self, x):
            return self.blocks[0][:2](self.features(x)).tanh()

    def loop(model):
        loss(model(images())).backward()
        yield state_of(model)

    assert_loops_match(Features, loop, budget="1GiB")
    assert_loops_match(Features, loop, tolerance={"rtol": 1e-3, "atol": 1e-3})


@both_forms
def test_a_compiled_block_may_change_its_input_in_place(backward):
    def build():
        return nn.Sequential(nn.LeakyReLU(inplace=True), Net())

    def loop(model):
        x = images().requires_grad_()
        hidden = x * 2
        (loss_of(model(hidden)) + hidden.square().sum()).backward()
        yield state_of(model, x=x.grad, hidden=hidden)

    assert_loops_match(build, loop, lambda: ((images().requires_grad_() * 2,), {}), backward=backward)


@both_forms
def test_an_input_that_needs_a_gradient_only_once_the_model_has_changed_it(backward):
    class Shifting(Net):
        def forward(self, x):
            return super().forward(x.add_(self.head.bias[:3, None, None]))

    def loop(model):
        x = example.clone()
        (loss_of(model(x)) + x.square().sum()).backward()
        yield state_of(model, x=x)

    example = images()
    assert_loops_match(Shifting, loop, lambda: ((example,), {}), backward=backward)


@both_forms
@pytest.mark.parametrize("fails_in", [None, "forward", "backward"])
def test_an_abandoned_step_leaks_nothing_even_without_the_garbage_collector(fails_in, backward, monkeypatch):
    fast, x = gradckpt.compile(Net(), (images(),), budget="min", backward=backward), images()
    fast(x).sum().backward()

    def fail(*args):
        raise KeyboardInterrupt

    if fails_in == "forward":
        monkeypatch.setattr(type(fast), "jojo_2", fail)
    if fails_in == "backward":
        fast.blocks[1][0].weight.register_hook(fail)
    before = live_bytes()
    gc.disable()
    try:
        try:
            result = fast(x)
            if fails_in:
                result.sum().backward()
        except KeyboardInterrupt:
            assert fails_in
        result = None
        torch.ones(1, requires_grad=True).sum().backward()  # drains the queue that the engine leaves after an error
        monkeypatch.setattr(gc, "collect", lambda: None)
        assert live_bytes() <= before
    finally:
        gc.enable()


def test_an_optimizer_that_steps_during_backward():
    def loop(model):
        def update(parameter):
            parameter.detach().sub_(0.1 * parameter.grad)
            parameter.grad = None

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        for _ in range(2):
            yield step(model, images())

    assert_loops_match(Net, loop)


def test_inside_the_users_own_checkpoint_and_flop_counter():
    def loop(model):
        loss_of(checkpoint(model, images(3), use_reentrant=False)).backward()
        yield {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        with FlopCounterMode(display=False) as counter:
            loss_of(model(images(5))).backward()
        assert counter.get_total_flops()
        yield [parameter.grad for parameter in model.parameters()]

    assert_loops_match(with_dropout, loop)


def test_functional_transforms_run_the_original():
    def loop(model):
        weights, x = dict(model.eval().named_parameters()), images()
        yield torch.func.grad(lambda weights: torch.func.functional_call(model, weights, x).sum())(weights)

    assert_loops_match(Net, loop)


def test_torch_compile_around_it_keeps_the_results_and_the_budget():
    def loop(model):
        outer = torch.compile(nn.Sequential(model, nn.Tanh()), backend="aot_eager")
        for _ in range(2):
            yield step(outer, images(16, 16))
        peaks.append(step_memory(outer, images(16, 16)))

    peaks = []
    assert_loops_match(lambda: Net(depth=6), loop, lambda: ((images(16, 16),), {}), ROUNDING, budget="1200KiB")
    assert peaks[1] <= 1200 * 1024 < peaks[0]


def test_a_model_that_holds_a_compiled_one_compiles():
    histories = []
    for compiled in (False, True):
        torch.manual_seed(0)
        inner = Net()
        model = nn.Sequential(gradckpt.compile(inner) if compiled else inner, nn.Linear(5, 2))
        model = gradckpt.compile(model, (images(),), budget="min") if compiled else model
        torch.manual_seed(1)
        histories.append([step(model, images()), step(inner.eval() and model, images())])
    assert_same(*histories)
