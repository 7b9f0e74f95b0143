"""Every way to compute a value that the planner is offered, whether or not a search would pick it."""

import pytest
import torch
from torch import nn
from training import Net, assert_loops_match, assert_same, assert_trains_like_eager, images, state_of

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.compiler import compile_source
from gradckpt.measure.probe import Estimator, made_up
from gradckpt.ops import aten
from gradckpt.options import Options
from gradckpt.plan.schedule import Expander, are_twins, from_keys
from gradckpt.planner import Planner
from gradckpt.runtime import load_source
from gradckpt.spec import Spec
from gradckpt.trace import trace_step
from gradckpt.verify.rehearsal import Rehearsal

CONVOLUTIONS = {
    "strided": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1), (8, 9)),
    "with_unread_edges": (lambda: nn.Conv2d(4, 4, (2, 3), stride=(3, 4)), (10, 9)),
    "dilated_in_groups": (lambda: nn.Conv2d(4, 8, 3, stride=2, padding=3, dilation=2, groups=2), (8, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1), (5, 6)),
    "one_dimension": (lambda: nn.Conv1d(4, 6, 4, stride=3), (12,)),
    "three_dimensions": (lambda: nn.Conv3d(4, 6, 2, stride=(1, 2, 3)), (4, 5, 6)),
}


def with_recipe(planner, recipe):
    """The plan that keeps everything, with `recipe` computing its results once more before their first use."""
    steps = Expander(planner.problem).keep_all().steps
    first_use = next(index for index, step in enumerate(steps) if set(recipe.outputs) & set(step.inputs))
    keys = [step.key for step in steps]
    plan = from_keys(planner.problem, [*keys[:first_use], recipe.key, *keys[first_use:]])
    assert any(are_twins(step, recipe) for step in plan.steps)
    return plan


def assert_plan_matches_eager(planner, plan):
    rehearsal = Rehearsal(planner.trace)
    got, _ = rehearsal.run_program(load_source(planner.emit(plan))(planner.trace.model), measure=False)
    assert_same(got, rehearsal.run_original(2**30), rtol=1e-10, atol=1e-10)


def planner_for(model, x):
    # With no measurements nothing is refused, so a wrong recipe cannot hide behind its own check.
    return Planner(trace_step(model.double(), (x.double(),), prober=Estimator), Options())


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_an_input_gradient_as_the_opposite_convolution(name):
    build, size = CONVOLUTIONS[name]
    model = nn.Sequential(nn.PReLU(), build(), nn.Flatten(), nn.Softmax(1))
    planner = planner_for(model, torch.randn(2, 4, *size))
    [op] = [op for op in planner.problem.plain if op.meta["backward"] and op.target is aten.convolution.default]
    assert_plan_matches_eager(planner, with_recipe(planner, planner.problem.plain[op]))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        x = nn.functional.gelu(self.layers[0](x))
        heads = self.layers[1](x).unflatten(2, (2, 16)).transpose(1, 2)
        x = x + ((heads @ heads.mT).softmax(-1) @ heads).transpose(1, 2).flatten(2)
        # Samples meet here, through views that no tile may cross.
        return self.layers[2](x.transpose(0, 1).tanh().flatten(0, 1).sin().t().reshape(x.shape).softmax(0))


@pytest.mark.parametrize("batch", [12, 7])
def test_each_tiled_chain_across_reshapes(batch):
    planner = planner_for(Attention(), torch.randn(batch, 40, 32))
    tiled = [recipe for recipe in planner.problem.recipes if recipe.tiling]
    assert any(len({g.spec(node).shape[0] for node in recipe.tiling.dims}) > 1 for recipe in tiled)
    for recipe in tiled:
        assert_plan_matches_eager(planner, with_recipe(planner, recipe))


def test_a_whole_block_is_replayed_by_tiles():
    planner = planner_for(Net(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), depth=2), images(10, 16))
    is_deep = [r for r in planner.problem.recipes if sum(op.target is aten.convolution.default for op in r.members) > 1]
    replays = [recipe for recipe in is_deep if not recipe.members[-1].meta["backward"]]
    assert replays
    for recipe in replays:
        assert_plan_matches_eager(planner, with_recipe(planner, recipe))


def test_the_halves_of_a_convolutions_backward_are_one_call_where_there_is_room():
    roomy, lean = (compile_source(Net(), (images(16, 32),), budget=budget) for budget in ("200%", "min"))
    assert roomy.source.count("[True, True, False])") >= 2 > lean.source.count("[True, True, False])")
    assert roomy.verdict.peak <= roomy.plan.peak


def test_no_opposite_convolution_where_it_would_be_too_large():
    model = nn.Sequential(
        nn.PReLU(), nn.ConvTranspose2d(4, 4, 2, dilation=2, output_padding=1), nn.Flatten(), nn.Tanh()
    )
    planner = planner_for(model, torch.randn(2, 4, 5, 6))
    assert not any(op.meta["backward"] and op.target is aten.convolution.default for op in planner.problem.plain)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, nn.PReLU(), nn.PReLU()

    def forward(self, x):
        return self.last(self.function(self.first(x).sin()).tanh())


AWKWARD = {
    "squared": (lambda x: x @ x, (96, 96)),
    "its_own_filter": (lambda x: nn.functional.conv1d(x, x, padding=64), (8, 8, 128)),
    "a_bias_for_each_row": (lambda x: torch.addmm(x.cos(), x, x.T.cos()), (96, 96)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_tiles_slice_exactly_the_arguments_that_have_rows(name):
    function, shape = AWKWARD[name]
    planner = planner_for(Between(function), 0.1 * torch.randn(shape))
    for recipe in planner.problem.recipes:
        if recipe.tiling:
            assert_plan_matches_eager(planner, with_recipe(planner, recipe))


ACTIVATIONS = [
    *(kind(inplace=True) for kind in (nn.ELU, nn.Hardsigmoid, nn.Hardswish, nn.LeakyReLU, nn.Mish, nn.ReLU6, nn.SiLU)),
    *(nn.Hardshrink(), nn.Softplus(), nn.Softshrink(), nn.PReLU(8)),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: type(activation).__name__)
def test_an_activation_joins_chains_in_forward_and_backward(activation):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), activation, nn.Conv2d(8, 8, 1), nn.Tanh())
    planner = planner_for(model, 4 * images(8, 16))
    assert not g.find(planner.problem.graph, aten.clone.default)
    own = [op for op in planner.problem.plain if op.meta["origin"].module == "1" and not op.meta["backward"]]
    with_it = [r for r in planner.problem.recipes if r.tiling and len(r.members) > 1]
    with_it = [r for r in with_it if any(op.meta["position"] == own[-1].meta["position"] for op in r.members)]
    assert {recipe.members[-1].meta["backward"] for recipe in with_it} == {False, True}
    for recipe in with_it:
        assert_plan_matches_eager(planner, with_recipe(planner, recipe))
    assert_plan_matches_eager(planner, Expander(planner.problem).keep_all())


class SavesACopyOfItsOutput(Net):
    def forward(self, x):
        features = self.features(x)
        return features, features.clone().sin()


def test_the_caller_may_change_an_output_of_which_backward_has_a_copy():
    def loop(model):
        features, other = model(images())
        (features.mul_(2).sum() + other.sum()).backward()
        yield state_of(model)

    assert_loops_match(SavesACopyOfItsOutput, loop, budget="200%")


class ChangesItsCopyInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, changed):
        ctx.save_for_backward(*[x, x.clone()][:: 1 if changed == "original" else -1])
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        written, read = ctx.saved_tensors
        written[:, 1:] += read[:, :-1]
        return gradient * written, None


@pytest.mark.parametrize("changed", ["copy", "original"])
def test_a_saved_copy_stays_where_backward_writes_one_of_the_two(changed):
    model = Between(lambda x: ChangesItsCopyInBackward.apply(x * 2, changed))
    planner = planner_for(model, torch.randn(8, 32))
    assert_plan_matches_eager(planner, Expander(planner.problem).keep_all())


MASKS = {
    "causal": {"is_causal": True},
    "shared": {"attn_mask": torch.ones(32, 32, dtype=torch.bool).triu(-3)},
    "for_each_sample": {"attn_mask": torch.arange(32) <= torch.arange(8).view(8, 1, 1, 1)},
}


@pytest.mark.parametrize("mask", MASKS)
def test_the_backward_of_attention_by_tiles(mask):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x.cos(), x.tanh(), **MASKS[mask])

    planner = planner_for(Between(attend), torch.randn(8, 2, 32, 32))
    tiled = [r for r in planner.problem.recipes if r.tiling and any(ops.is_attention(op.target) for op in r.members)]
    assert tiled
    for recipe in tiled:
        assert_plan_matches_eager(planner, with_recipe(planner, recipe))


@pytest.mark.parametrize(("stored", "batch", "label"), [("fine", 8, "batch"), ("batch", 11, "fine")])
def test_a_stored_plan_stays_tiled_at_a_batch_with_other_tiles(stored, batch, label):
    first = planner_for(Attention(), torch.randn(12, 40, 32))
    tiled = (r for r in first.problem.recipes if r.tiling and r.tiling.label == stored)
    recipe = next(r for r in tiled if len({g.spec(node).shape[0] for node in r.tiling.dims}) > 1)
    planner = planner_for(Attention(), torch.randn(batch, 40, 32))
    plan = planner.reuse(first.record(with_recipe(first, recipe)).plan)
    assert [step.tiling.label for step in plan.steps if step.tiling] == [label]
    assert_plan_matches_eager(planner, plan)


def test_made_up_doubles_show_the_order_of_a_sum():
    terms = made_up(Spec.of(torch.empty(64, 64, dtype=torch.float64)), seed=0)
    assert not torch.equal(terms.cumsum(1)[:, -1], terms.flip(1).cumsum(1)[:, -1])


def test_the_leanest_plan_in_float64_has_the_same_bits():
    assert_trains_like_eager(lambda: Net(depth=2).double(), lambda n: ((images(n, 32).double(),), {}), batches=(8,))


def test_the_peak_of_a_tiled_plan_is_as_predicted():
    compilation = compile_source(Attention(), (torch.randn(12, 40, 32),), budget="min")
    assert 0.99 * compilation.plan.peak <= compilation.verdict.peak <= compilation.plan.peak
