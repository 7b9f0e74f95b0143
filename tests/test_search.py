"""The planner against the exact optimum, and its two memory simulators against each other."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from optimum import least_added_seconds
from random_graphs import RandomModel
from training import FORMS, Net, assert_trains_like_eager, images

from gradckpt.measure.probe import Estimator
from gradckpt.options import Options
from gradckpt.plan import moves, refine
from gradckpt.plan.refine import Refiner
from gradckpt.plan.schedule import Plan
from gradckpt.plan.search import Search
from gradckpt.plan.timeline import BLOCK, EMPTY, steps_in
from gradckpt.planner import Planner
from gradckpt.trace import trace_step

BRANCHY = [
    ("conv_norm_relu", 1, 1, 0),
    ("gelu", 1, 1, 0),
    ("conv", 2, 1, 1),
    ("mul", 1, 2, 0),
    ("conv", 1, 1, 0),
    ("add", 1, 5, 0),
]
MODELS = {"residual": lambda: Net(depth=4), "branchy": lambda: RandomModel(BRANCHY)}


def planner_for(name):
    return Planner(trace_step(MODELS[name](), (images(16, 32),)), Options())


@pytest.mark.parametrize(("name", "share"), [("residual", 0.7), ("residual", 0.6), ("branchy", 0.9)])
def test_the_added_time_is_within_five_percent_of_the_optimum(name, share):
    planner = planner_for(name)
    search = Search(planner.problem)
    budget = int(share * search.partitioner.keep_all.peak)
    optimum = least_added_seconds(planner.problem, budget)
    plan = search.within(budget)
    assert 0 < optimum < numpy.inf
    assert plan.peak <= budget
    assert plan.seconds - planner.eager_seconds <= 1.05 * optimum


@pytest.mark.parametrize("name", MODELS)
def test_the_incremental_simulator_agrees_with_the_plain_one_after_many_edits(name):
    problem = planner_for(name).problem
    start, refiner = Search(problem).partitioner.keep_all, Refiner(problem)
    t = refiner.tables.timeline(numpy.array([refiner.recipe_ids[step] for step in start.steps]))
    t.prices[:] = 1e-9
    urn, rng = numpy.arange(len(refiner.tables.values)), numpy.ones(1, numpy.uint64)
    moves.anneal_round(t, rng, urn, 20_000, start.peak // 2, 1e-3, t.slots.copy(), 0.0)
    plan = Plan(problem, [refiner.all_recipes[index] for index in steps_in(t.slots)])
    assert plan.steps != start.steps
    assert (t.memory + t.lift.repeat(BLOCK))[t.slots != EMPTY].tolist() == (plan.memory - problem.headroom).tolist()


def test_the_plan_is_the_same_on_one_thread(monkeypatch):
    side_by_side = [step.key for step in Search(planner_for("residual").problem).leanest().steps]
    monkeypatch.setattr(refine, "ThreadPoolExecutor", lambda _: ThreadPoolExecutor(1))
    assert [step.key for step in Search(planner_for("residual").problem).leanest().steps] == side_by_side


def test_the_leanest_plan_of_a_resnet_holds_less_than_three_of_its_widest_tensors():
    torchvision = pytest.importorskip("torchvision")
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [3, 1, 1, 1])
    trace = trace_step(model, (torch.empty(256, 3, 224, 224),), prober=Estimator)
    plan = Planner(trace, Options.parse("min", kernels="fused")).plan()
    assert plan.peak < 3 * max(map(plan.problem.size, plan.problem.producers))


def test_a_resnet_is_cut_between_its_blocks():
    torchvision = pytest.importorskip("torchvision")
    planner = Planner(
        trace_step(torchvision.models.resnet18(), (torch.empty(64, 3, 224, 224),), prober=Estimator), Options()
    )
    firsts = {}
    for op in planner.problem.plain:
        firsts.setdefault(planner.problem.segment_of(op), op.meta["origin"].module)
    assert list(firsts.values()) == ["conv1", *(f"layer{n}.{i}.conv1" for n in range(1, 5) for i in range(2)), "fc"]


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("goal", [{"budget": "min"}, {"budget": None}, {"budget": None, "slowdown": "10%"}])
def test_a_step_of_views_alone_takes_no_time(goal, backward):
    def inputs(batch):
        return (images(batch).requires_grad_(),), {}

    assert_trains_like_eager(torch.nn.Flatten, inputs, backward=backward, **goal)


@pytest.mark.parametrize("goal", [{"budget": "min"}, {}, {"slowdown": "50%"}, {"budget": "80%"}])
def test_a_refused_fused_kernel_stays_out_of_the_plan(goal, monkeypatch):
    def measure(prober, recipe, in_place):
        return None if recipe.fused and len(recipe.members) > 1 else recipe.workspace

    monkeypatch.setattr("gradckpt.planner.measure_recipe", measure)
    model = torch.nn.Sequential(
        *(layer() for _ in range(3) for layer in (torch.nn.PReLU, torch.nn.Tanh, torch.nn.GELU))
    )
    planner = Planner(trace_step(model, (images(),), prober=Estimator), Options.parse(kernels="fused", **goal))
    assert not any(step.fused and len(step.members) > 1 for step in planner.plan().steps)
