"""What `gradckpt.compile` promises: budgets, refusals, the generated file, and a model left as it was."""

import ast
import importlib
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from training import FORMS, Net, assert_same, images, measured_peak, state_of, step, step_memory

import gradckpt
from gradckpt.compiler import compile_source
from gradckpt.runtime import load_source
from gradckpt.units import parse_bytes
from gradckpt.verify import verify_file

both_forms = pytest.mark.parametrize("backward", FORMS)


def deep():
    torch.manual_seed(0)
    return Net(depth=10)


X = torch.randn(16, 3, 24, 24, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def eager_bytes():
    return step_memory(deep(), X)


@pytest.fixture(scope="module", params=FORMS)
def source(request):
    return compile_source(deep(), (X,), budget="50%", backward=request.param).source


@pytest.mark.parametrize(
    ("backward", "percent"), [("scheduled", 100), ("scheduled", 45), ("scheduled", 22), ("autograd", 45)]
)
def test_the_measured_peak_is_within_the_budget_and_close_to_the_prediction(backward, percent, eager_bytes):
    compilation = compile_source(deep(), (X,), budget=f"{percent}%", backward=backward)
    measured = step_memory(compilation.module(), X)
    assert measured <= eager_bytes * percent / 100
    assert measured == pytest.approx(compilation.plan.peak, rel=0.03)
    assert compilation.planner.eager_peak == pytest.approx(eager_bytes, rel=0.03)


def test_less_memory_costs_more_time_and_the_default_is_in_between():
    goals = [{"budget": "100%"}, {"slowdown": "5%"}, {}, {"budget": "min"}]
    full, within_time, knee, least = plans = [compile_source(deep(), (X,), **goal).plan for goal in goals]
    assert [plan.peak for plan in plans] == sorted({plan.peak for plan in plans}, reverse=True)
    assert full.seconds < within_time.seconds < knee.seconds < least.seconds
    assert within_time.seconds <= 1.05 * full.seconds


def test_the_reserve_is_set_aside_for_the_loss():
    class Dense(Net):
        def forward(self, x):
            return self.features(x)

    labels, model = torch.randint(8, (16, 24, 24)), Dense(depth=10)
    budget = step_memory(model, X) // 2
    fast = gradckpt.compile(model, (X,), budget=budget)
    assert measured_peak(lambda: nn.functional.cross_entropy(fast(X), labels).backward()) <= budget
    with pytest.raises(gradckpt.GradckptError, match="the loss holds"):
        gradckpt.compile(model, (X,), budget=budget, reserve=budget)


@both_forms
def test_an_impossible_budget_names_the_op_at_the_peak_and_a_budget_that_works(backward):
    with pytest.raises(gradckpt.GradckptError, match=r"(?s)no plan found.*training\.py:\d+.*At the peak") as refusal:
        gradckpt.compile(deep(), (X,), budget="3%", backward=backward)
    offer = re.search(r"a budget of (\S+)", refusal.value.hint)[1]
    assert step_memory(gradckpt.compile(deep(), (X,), budget=offer, backward=backward), X) <= parse_bytes(offer)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": "half"}, "cannot read 'half'"),
        ({"budget": "50%", "slowdown": "10%"}, "both given"),
        ({"slowdown": "-50%"}, "The fastest is predicted"),
        ({"backward": "manual"}, "backward cannot be 'manual'"),
        ({"backward": "autograd", "kernels": "fused"}, "need the scheduled backward"),
        ({"args": (torch.randn(4, 5, 8, 8),)}, "channels"),
        ({"args": (X, X)}, "does not take these inputs"),
        ({"args": (X.to_sparse(),)}, "only plain tensors"),
        ({"args": (torch.empty(2, 3, 8, 8, device="meta"),)}, "meta"),
        ({"args": (torch.zeros(1).expand(10**5, 3, 2000, 2000),)}, "more than half"),
        ({"model": Net().requires_grad_(False)}, "no output of Net needs a gradient"),
        ({"model": nn.LazyConv2d(4, 1)}, "not initialised"),
        ({"model": Net}, "must be an nn.Module"),
    ],
)
def test_bad_input_is_refused_with_a_line_a_cause_and_a_hint(options, cause):
    with pytest.raises(gradckpt.GradckptError, match=cause) as refusal:
        gradckpt.compile(**{"model": Net(), "args": (images(),), **options})
    assert refusal.value.hint
    assert re.search(r"(training|test_compile)\.py:\d+", str(refusal.value))


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("gradckpt.trace.recorder.MAX_OPS", 50)
    with pytest.raises(gradckpt.GradckptError, match="more than 50 ops"):
        gradckpt.compile(deep(), (X,))


@both_forms
def test_compiling_leaves_the_model_and_the_random_stream_untouched(backward):
    model, x = Net(nn.Dropout(0.5)), images().requires_grad_()
    model(x).sum().backward()
    model.blocks[1].eval()
    model.stem.weight.register_hook(lambda grad: pytest.fail("a parameter's hook ran"))
    tensors, before = [*model.parameters(), *model.buffers(), x], state_of(model, x=(x, x.grad))
    versions = [tensor._version for tensor in tensors]
    gradckpt.compile(model, (x,), budget="min", backward=backward)
    assert_same(state_of(model, x=(x, x.grad)), before)
    assert [tensor._version for tensor in tensors] == versions
    assert all(now is then for now, then in zip([*model.parameters(), *model.buffers()], tensors))
    assert [block.training for block in model.blocks] == [True, False, True]


def test_compiling_needs_far_less_than_an_eager_step():
    model, x = Net(depth=24), images(32, 32)
    assert measured_peak(lambda: gradckpt.compile(model, (x,), budget="25%")) < 0.5 * step_memory(model, x)


def test_the_text_is_readable_and_holds_no_weights(source):
    tree = ast.parse(source)
    methods = [node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    assert {"forward_", "jojo_0", "jojo_10"} <= set(methods)
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [getattr(node, "module", None) or node.names[0].name for node in imports] == ["torch", "gradckpt.runtime"]
    for expected in (
        "FORMAT = 2",
        "torch._convolution(",
        "torch.native_batch_norm(",
        "torch.relu",
        "torch.add(",
        "blocks.3",
    ):
        assert expected in source
    numbers = {
        node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, float)
    }
    assert numbers <= {0.0, 0.1, 1e-5}


def test_the_same_inputs_give_the_same_text_in_another_process(source):
    backward = load_source(source).record["options"]["backward"]
    call = f"compile_source(deep(), (X,), budget='50%', backward='{backward}')"
    script = f"from test_compile import *; print({call}.source, end='')"
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=__file__.rpartition("/")[0], capture_output=True, text=True
    )
    assert run.stdout == source, run.stderr


def test_an_imported_file_trains_with_its_own_text_and_no_search(source, tmp_path, monkeypatch, searches):
    (tmp_path / "deep_ckpt.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deep_ckpt", raising=False)
    checkpointed, calls = importlib.import_module("deep_ckpt").Checkpointed, []
    jojo = checkpointed.jojo_10
    monkeypatch.setattr(checkpointed, "jojo_10", lambda *args: calls.append(1) or jojo(*args))
    assert_same(step(checkpointed(deep()), X), step(deep(), X))
    assert calls
    assert not searches


@pytest.mark.parametrize("other", [lambda: Net(depth=2), lambda: Net(nn.Tanh(), depth=10)])
def test_a_file_given_another_model_still_computes_that_model(source, other):
    states = []
    for wrap in (load_source(source), lambda model: model):
        torch.manual_seed(0)
        states.append(step(wrap(other()), X))
    assert_same(*states)
    with pytest.raises(gradckpt.GradckptError, match="not made for this"):
        verify_file(load_source(source), other(), (X,))


@pytest.mark.parametrize(
    ("right", "wrong", "first"),
    [
        ("torch.add(", "torch.sub(", "output differs"),
        ("True, 0.1, 1e-05", "True, 0.2, 1e-05", r"blocks\.0\.1\.running_mean differs"),
        ("num_batches_tracked.add_(1)", "num_batches_tracked.add_(2)", r"blocks\.0\.1\.num_batches_tracked differs"),
        ("torch.relu", "torch.rellu", "the generated code raised AttributeError"),
    ],
)
def test_a_corrupted_file_fails_and_names_the_first_tensor_that_differs(source, right, wrong, first):
    assert "bit for bit" in verify_file(load_source(source), deep(), (X,))
    with pytest.raises(gradckpt.GradckptError, match=first):
        verify_file(load_source(source.replace(right, wrong, 1)), deep(), (X,))


def test_a_wrong_gradient_is_caught_even_behind_a_head_of_zeros():
    model = Net()
    nn.init.zeros_(model.head.weight)
    source = compile_source(model, (X,), budget="100%").source
    with pytest.raises(gradckpt.GradckptError, match=r"the gradient of blocks\.0\.\S+ differs"):
        verify_file(load_source(source.replace(", 0, grad_input=", ", 0.5, grad_input=", 1)), model, (X,))


def test_kernels_that_are_not_deterministic_are_allowed_their_own_noise():
    @torch.library.custom_op("tests::jitter", mutates_args=())
    def jitter(x: torch.Tensor) -> torch.Tensor:
        return x * (1 + 3e-7 * torch.randn(x.shape, generator=dice))

    dice = torch.Generator()
    jitter.register_fake(torch.empty_like)
    jitter.register_autograd(lambda ctx, grad: jitter(grad))

    class Jittery(Net):
        def forward(self, x):
            return self.head(jitter(self.blocks[0][1](self.stem(x))).square().mean((2, 3)))

    # The stem's bias has a gradient of zero but for rounding.
    compilation = compile_source(Jittery(), (X,), budget="1GiB")
    assert "own noise" in str(compilation.verdict)
    with pytest.raises(gradckpt.GradckptError, match="differs"):
        verify_file(load_source(compilation.source.replace("1e-05", "1e-03")), Jittery(), (X,))


def test_a_newer_format_and_a_damaged_record_are_refused(source):
    with pytest.raises(gradckpt.GradckptError, match="upgrade gradckpt"):
        load_source(source.replace("FORMAT = 2", "FORMAT = 99"))
    with pytest.raises(gradckpt.GradckptError, match="damaged"):
        load_source(source.replace("'plan': ['", "'plan': ['AAAA"))(deep())(X)


@both_forms
def test_names_from_the_model_stay_text(backward):
    names = [
        '"""; raise SystemExit #',
        "new\nline\\",
        "class",
        "torch",
        "frame",
        "kernel_0",
        "größe",
        "0",
        "x",
        "grad_x",
    ]
    model = nn.Sequential(nn.Conv2d(3, 4, 1))
    for name in names:
        model.add_module(name if name != "0" else "00", nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()))
    model.__class__ = type('Odd"""\n', (nn.Sequential,), {})
    compilation = compile_source(model, (X,), budget="min", backward=backward, made_from={"model": names[0]})
    assert "raise SystemExit" in compilation.source
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(compilation.source)))


def test_a_corrupt_or_unwritable_cache_changes_nothing(tmp_path, monkeypatch):
    def text_with(folder):
        monkeypatch.setenv("GRADCKPT_CACHE_DIR", str(folder))
        return compile_source(Net(), (X,), budget="50%").source

    expected = text_with(tmp_path / "clean")
    (file,) = (tmp_path / "clean").iterdir()
    (tmp_path / "corrupt").mkdir()
    (tmp_path / "corrupt" / file.name).write_bytes(file.read_bytes().replace(b"[0,", b"[9999999,")[:-7] + b"\xff\x00")
    assert text_with(tmp_path / "corrupt") == expected
    assert text_with(file / "not a folder") == expected


def test_the_size_of_an_op_counts_the_tensors_in_its_lists(monkeypatch):
    class Joining(nn.Linear):
        def forward(self, x):
            return torch.cat([super().forward(x)] * 101)

    # The result alone would fit in half of this.
    monkeypatch.setattr("gradckpt.measure.probe.capacity_bytes", lambda device: 3 * 101 * 7 * 4)
    with pytest.raises(gradckpt.GradckptError, match=r"cat.*more than half"):
        gradckpt.compile(Joining(1, 1), (torch.ones(7, 1),))
