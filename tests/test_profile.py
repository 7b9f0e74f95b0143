"""`gradckpt.profile` and the command: are the figures right, and is the caller left alone?"""

import copy
import json
import random
from functools import partial

import pytest
import torch
from test_cli_support import EXAMPLE, NET, workspace  # noqa: F401
from test_profile_support import Net, allocator_peak, classify, images, step_peak
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import gradckpt
from gradckpt.measure import room
from gradckpt.profiling import comparison
from gradckpt.profiling.bench import Bench
from gradckpt.profiling.request import parse_peers
from gradckpt.profiling.timing import Estimate, interleave, noise_warning

close_to = partial(pytest.approx, rel=0.02)
eager_only = partial(gradckpt.profile, budgets=[], peers=[], rounds=0)


def by_hand(model):
    def forward(x):
        x = checkpoint(model.stem, x, use_reentrant=False)
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return model.head(x.mean((2, 3)))

    return forward


@pytest.fixture(scope="module")
def found():
    return gradckpt.profile(Net(), images(), budgets=["60%", "knee"], rounds=3)


@pytest.mark.parametrize("amp", [False, True])
def test_peaks_agree_with_an_independent_measurement(amp):
    model, x = Net(), images()
    with torch.autocast("cpu", enabled=amp):
        found = gradckpt.profile(model, x, budgets="60%", peers="blocks", rounds=0)
        compiled = gradckpt.compile(model, x, budget="60%")
    for method, forward in [("eager", model), ("gradckpt:60%", compiled), ("checkpoint_blocks", by_hand(model))]:
        assert found[method].peak_bytes == close_to(step_peak(forward, x, amp=amp)), method


def test_a_peer_under_autocast_casts_its_weights_again():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)) for _ in range(8)))
    x = torch.randn(512, 256)

    def forward(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    with torch.autocast("cpu"):
        run = gradckpt.profile(model, x, budgets=[], peers="blocks", rounds=0, loss=torch.sum)["checkpoint_blocks"]

    def step():
        with torch.autocast("cpu"):
            output = forward(x)
        output.sum().backward()

    step()
    assert run.peak_bytes == close_to(allocator_peak(step))


def test_checkpoint_sequential_is_torchs_own():
    layers = (layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.Tanh()))
    model, x = nn.Sequential(*layers), torch.randn(512, 64)
    run = gradckpt.profile(model, x, budgets=[], peers="sequential", rounds=0)["checkpoint_sequential"]
    assert run.peak_bytes == close_to(step_peak(partial(checkpoint_sequential, model, 4, use_reentrant=False), x))


def test_predictions_stand_beside_measurements(found):
    assert [run.method for run in found.runs] == [
        "eager",
        "gradckpt:60%",
        "gradckpt",
        "checkpoint_blocks",
        "checkpoint_sequential",
    ]
    assert found["gradckpt:60%"].peak_bytes <= 0.6 * found["eager"].peak_bytes
    for run in found.runs:
        assert run.predicted_peak_bytes == pytest.approx(run.peak_bytes, rel=0.1), run.method
        assert run.step_seconds == sorted(run.round_seconds)[1]
        assert run.method in str(found)


def test_replayed_work_is_what_torch_counts(found):
    def flops(forward):
        with FlopCounterMode(display=False) as counter:
            classify(forward, images())
        return counter.get_total_flops()

    model = Net()
    assert found["eager"].replayed_work == 0
    assert found["checkpoint_blocks"].replayed_work == close_to(flops(by_hand(model)) / flops(model) - 1)


def test_the_loss_takes_its_memory():
    model, x = nn.Linear(4, 2000), torch.randn(64, 4)
    assert eager_only(model, x)["eager"].peak_bytes == close_to(step_peak(model, x))
    assert eager_only(model, x, loss=torch.sum)["eager"].peak_bytes < 0.6 * step_peak(model, x)
    assert eager_only(model, x, reserve="8MiB")["eager"].peak_bytes > 8 * 2**20


def test_a_model_that_returns_its_loss_is_trained_on_that():
    class Scored(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return {"loss": logits.mean(), "logits": logits}

    model, x = Scored(4, 2000), torch.randn(64, 4)

    def step():
        output = model(x)
        output["loss"].backward()

    step()
    assert eager_only(model, x)["eager"].peak_bytes == close_to(allocator_peak(step))


def test_what_the_model_holds_between_steps_counts():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.last = x.repeat(100, 1)
            return super().forward(x)

    x = torch.randn(64, 32)
    assert eager_only(Remembering(32, 2), x)["eager"].peak_bytes == close_to(2 * 100 * x.nbytes)


def test_the_caller_is_left_as_it_was():
    class Stateful(Net):
        def forward(self, x):
            self.seen = x.mul_(2).mean()
            return super().forward(x)

    model, x = Stateful(depth=2), images()
    classify(model, x)
    model.head.bias.grad = None
    model.head.weight.register_post_accumulate_grad_hook(lambda weight: weight.data.zero_())
    attributes = [dict(vars(module)) for module in model.modules()]
    state, gradients, batch = copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()], x])
    dice = torch.get_rng_state(), random.getstate()

    with torch.no_grad():
        found = gradckpt.profile(model, x, budgets="70%", rounds=1)

    assert {run.status for run in found.runs} == {"measured"}
    torch.testing.assert_close([model.state_dict(), x], [state, batch], rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), dice[0]) and random.getstate() == dice[1]
    for module, before in zip(model.modules(), attributes):
        assert vars(module).keys() == before.keys() and all(vars(module)[key] is before[key] for key in before)


def test_an_interrupt_leaves_the_model_as_it_was():
    model, calls = Net(depth=2), []
    weights = list(model.parameters())

    def loss(output):
        calls.append(1)
        if len(calls) == 2:  # under the peer's checkpoints
            raise KeyboardInterrupt
        return output.sum()

    with pytest.raises(KeyboardInterrupt):
        gradckpt.profile(model, images(), budgets=[], loss=loss)
    assert all(now is before for now, before in zip(model.parameters(), weights))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("how", ["limit", "free memory"])
def test_a_method_without_room_is_a_row_and_never_runs(found, monkeypatch, how):
    space = int(0.7 * found["eager"].peak_bytes)
    if how == "free memory":
        monkeypatch.setattr(comparison, "free_bytes", lambda device: space)
    ran, peaks = [], Bench.peaks
    monkeypatch.setattr(Bench, "peaks", lambda bench, method: ran.append(method.name) or peaks(bench, method))
    limit = space if how == "limit" else None
    tight = gradckpt.profile(Net(), images(), budgets="60%", peers="compile:0.5", rounds=1, limit=limit)

    assert ran == ["gradckpt:60%"]
    assert (tight["eager"].status, tight["eager"].peak_bytes) == ("does not fit", None)
    assert tight["eager"].predicted_peak_bytes == found["eager"].predicted_peak_bytes
    assert tight["torch.compile:0.5"].status == "does not fit"
    assert tight["gradckpt:60%"].step_seconds and "does not fit" in str(tight) and "does not fit" in tight.to_html()


def test_a_step_of_terabytes_is_only_predicted():
    model = nn.Sequential(nn.Upsample(scale_factor=2**16), nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1))
    found = gradckpt.profile(model, images(2), budgets="min")
    assert {run.status for run in found.runs} == {"does not fit"}
    assert all(run.predicted_peak_bytes > 2**40 for run in found.runs)
    assert "leave out workspaces" in str(found) and "leave out workspaces" in found.to_html()


@pytest.mark.parametrize(
    ("failing_step", "nbytes", "status"), [(2, 2**60, "does not fit"), (4, 2**60, "does not fit"), (2, -1, "failed")]
)
def test_a_method_that_raises_does_not_stop_the_others(failing_step, nbytes, status):
    steps = iter(range(1, 100))

    def loss(output):
        torch.empty(nbytes if next(steps) == failing_step else 0, dtype=torch.uint8)
        return output.sum()

    found = gradckpt.profile(Net(depth=2), images(), budgets=[], peers="blocks", rounds=2, loss=loss)
    assert [run.status for run in found.runs] == ["measured", status]
    assert [len(run.round_seconds) for run in found.runs] == [2, 0]


def test_a_budget_out_of_reach_shows_the_leanest_plan():
    run = gradckpt.profile(Net(depth=1), images(), budgets="1KiB", peers=[], rounds=0).runs[1]
    assert run.peak_bytes > 1024 and "no plan was found within 1.00 KiB" in run.note


def test_torch_compile_is_compiled_once_for_each_budget(monkeypatch):
    budgets = []

    def compile_fx(graph, examples):
        budgets.append(torch._functorch.config.activation_memory_budget)
        return graph.forward

    # Inductor's C++ takes longer than all the other tests together.
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    validates = torch.distributions.Distribution._validate_args
    found = gradckpt.profile(Net(depth=1), images(), budgets=[], peers="compile", rounds=2)
    assert torch.distributions.Distribution._validate_args == validates
    assert budgets == [1.0, 0.5] and torch._functorch.config.activation_memory_budget == 1.0
    assert found["torch.compile"].peak_bytes and found["torch.compile:0.5"].predicted_peak_bytes is None


def test_the_limits_of_containers_and_jobs_count(tmp_path):
    def group(folder, limit, used, names=("memory.max", "memory.current")):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in zip([*names, "memory.stat"], [limit, used, "inactive_file 10\ntotal_inactive_file 20\n"]):
            (tmp_path / folder / name).write_text(f"{text}")

    group("job", 1000, 300)
    group("job/step", "max", 200)
    group("other", 5, 0)
    group("memory", 500, 100, ("memory.limit_in_bytes", "memory.usage_in_bytes"))
    (tmp_path / "memberships").write_text("0::/job/step\n")
    assert sorted(room.free_in_cgroups(tmp_path, tmp_path / "memberships")) == [420, 710]


def test_rounds_are_interleaved_and_quick_steps_get_more():
    order = []
    interleave({name: lambda name=name: order.append(name) or 1.0 for name in "abc"}, 3)
    assert "".join(order) == "abcbcacab"
    assert [len(interleave({"a": lambda s=seconds: s}, None)["a"]) for seconds in (100, 3, 0.01)] == [3, 10, 25]


def test_noise_is_admitted():
    steady, jumpy = [1.0, 1.01, 0.99], [1.0, 1.4, 0.9]
    assert not noise_warning({"eager": steady})
    assert "too noisy" in noise_warning({"eager": steady, "peer": jumpy})
    assert "too few" in noise_warning({"eager": [1.0]})
    assert not Estimate.of_ratio([1.1, 1.3, 0.9], steady).differs_from(1)
    # A drift that slows both methods alike leaves their ratio clear.
    assert Estimate.of_ratio([1.1 * seconds for seconds in jumpy], jumpy).differs_from(1)


def test_peers_are_read_as_typed():
    names = [peer.name for peer in parse_peers(["checkpoint_blocks, compile", "torch.compile:.25", "blocks"])]
    assert names == ["checkpoint_blocks", "torch.compile", "torch.compile:0.5", "torch.compile:0.25"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"peers": "compile:2"}, "no peer"),
        ({"budgets": [0.5]}, "ambiguous"),
        ({"rounds": -1}, "rounds"),
        ({"loss": lambda output: output}, "`loss` returns a scalar"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(gradckpt.GradckptError, match=words):
        gradckpt.profile(nn.Linear(2, 2), torch.randn(3, 2), **options)


def test_the_command_writes_json_and_html_and_replaces_only_its_own(workspace):  # noqa: F811
    workspace.write("model.py", NET, EXAMPLE)
    command = ["profile", "model.py", "--budget", "70%", "--rounds", "1", "--json", "runs.json", "--html", "runs.html"]
    workspace.succeeds(*command)
    result = workspace.succeeds(*command, "--peers", "none")
    stored = json.loads((workspace.folder / "runs.json").read_text())
    assert (stored["format"], stored["version"]) == ("gradckpt-profile", 1)
    assert [run["method"] for run in stored["runs"]] == ["eager", "gradckpt:70%"]
    assert all(run["peak_bytes"] > 0 and run["step_seconds"] > 0 for run in stored["runs"])
    assert "Measured  eager" in result.err and "gradckpt:70%" in result.out and "Measured  " not in result.out

    (workspace.folder / "runs.html").write_text("<!DOCTYPE html>\nMine")
    assert "did not generate" in workspace.refuses(*command)
    assert (workspace.folder / "runs.html").read_text().endswith("Mine")
    assert "both name" in workspace.refuses("profile", "model.py", "--json", "same", "--html", "same")


@pytest.mark.parametrize("backward", ["scheduled", "autograd"])
def test_a_generated_file_runs_its_own_text(workspace, searches, backward):  # noqa: F811
    workspace.write("model.py", NET, EXAMPLE)
    workspace.succeeds("compile", "model.py", "--budget", "85%", "--backward", backward)
    generated, searched = workspace.folder / "model_ckpt.py", len(searches)

    def given(*options):
        workspace.succeeds("profile", generated, "--peers", "none", "--rounds", "0", "--json", "runs.json", *options)
        [_, run] = json.loads((workspace.folder / "runs.json").read_text())["runs"]
        return run

    run = given()
    assert run["method"] == "gradckpt:given" and run["peak_bytes"] == pytest.approx(
        run["predicted_peak_bytes"], rel=0.1
    )
    assert len(searches) == searched
    assert "specialised" in given("--input", "6x3x16x16")["note"]
    start = "def forward_(self, input_vars):\n"
    generated.write_text(generated.read_text().replace(start, f"{start}        torch.empty(2**22)\n"))
    assert given()["peak_bytes"] >= 4 * 2**22
