"""What only a GPU can show. These skip without one."""

import itertools
import re

import pytest
import torch
import torchvision
import transformers
from test_checksum import CHECKS
from test_data_writes import REFUSAL, Stack, clip_one_element, flip_two_signs
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from training import FORMS, Net, assert_loops_match, images, loss_of, state_of

import gradckpt
from gradckpt.compiler import compile_source
from gradckpt.runtime.checksum import OnDevice
from gradckpt.runtime.kernel import Kernel
from gradckpt.verify import verify_program

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def build():
    return torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)


def batch():
    return torch.randn(32, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)


def train(model, x):
    with torch.autocast("cuda", torch.bfloat16):
        result = model(x)
    loss_of(result).backward()
    return result


def step_memory(model, x):
    train(model, x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    train(model, x)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("backward", FORMS)
def test_aten_kernels_give_eagers_bits_with_deterministic_cudnn(backward, monkeypatch):
    def loop(model):
        for _ in range(2):
            yield state_of(model, output=train(model, batch()))

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert_loops_match(build, loop, lambda: (None, None), budget="40%", backward=backward, kernels="aten")


@pytest.mark.parametrize("kernels", ["aten", "fused"])
def test_the_budget_holds(kernels):
    model, x = build(), batch()
    eager = step_memory(model, x)
    with torch.autocast("cuda", torch.bfloat16):
        fast = gradckpt.compile(model, (x,), budget=eager // 4, kernels=kernels)
    assert step_memory(fast, x) <= eager // 4


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("has_triton", [True, False])
def test_checksums(check, has_triton, monkeypatch):
    def checksums(tensors):
        found = OnDevice(dict(enumerate(tensors))).wait()
        return [found[index] for index in range(len(tensors))]

    if has_triton:
        pytest.importorskip("triton")
    monkeypatch.setattr(OnDevice, "has_triton", has_triton)
    check(checksums, "cuda")
    assert OnDevice.has_triton == has_triton


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("change", [clip_one_element, flip_two_signs])
def test_a_write_through_data_is_refused_by_the_same_backward(change, backward):
    x = torch.randn(64, 8, 16, device="cuda")
    model = gradckpt.compile(Stack("conv").cuda(), (x,), budget="min", backward=backward, kernels="aten")
    model(x).sum().backward()
    loss = model(x).sum()
    change(model.layers[0].weight)
    with pytest.raises(gradckpt.GradckptError, match=REFUSAL):
        loss.backward()
    model(x).sum().backward()


class Attention(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.layers = backend, nn.ModuleList(nn.Linear(128, 384) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            query, key, value = layer(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
            with sdpa_kernel([self.backend, SDPBackend.MATH], set_priority=True):
                y = nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=0.25, is_causal=True)
            x = x + y.transpose(1, 2).flatten(2)
        return x


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_with_dropout(backend, backward):
    def loop(model):
        result = train(model, torch.randn(8, 64, 128, device="cuda"))
        gradients = [parameter.grad / parameter.grad.abs().max() for parameter in model.parameters()]
        yield result, gradients, torch.cuda.get_rng_state().float()

    def build():
        return Attention(getattr(SDPBackend, backend)).cuda()

    # Their backward adds in any order.
    tolerance = {"rtol": 0, "atol": 0.02}
    assert_loops_match(build, loop, lambda: (None, None), tolerance, backward=backward, kernels="aten")


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_model_that_drops_an_idle_mask_unless_it_is_traced(model_type):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, num_key_value_heads=1, use_cache=False, **sizes)
    model, tokens = transformers.AutoModel.from_config(config).cuda().train(), torch.randint(99, (8, 64), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        compilation = compile_source(model, (tokens, torch.ones_like(tokens)), budget="min", kernels="aten")
    assert "attention masks" in str(compilation.verdict)


@pytest.mark.parametrize("seed", [0, 1])
def test_reseeding_the_gpu_is_refused_and_undone(seed):
    class Reseeding(nn.Linear):
        def forward(self, x):
            torch.cuda.manual_seed(seed)
            return nn.functional.dropout(super().forward(x))

    model, x = Reseeding(8, 8).cuda(), torch.ones(4, 8, device="cuda")
    torch.manual_seed(0)
    before = torch.cuda.get_rng_state()
    with pytest.raises(gradckpt.GradckptError, match="reseeds"):
        gradckpt.compile(model, (x,))
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_copy_to_the_host_is_waited_for():
    class Offloading(nn.Linear):
        def forward(self, x):
            first = super().forward(x).to("cpu", non_blocking=True)
            second = torch.empty(x.shape).copy_(x, non_blocking=True)
            torch.cuda.synchronize()
            return (first * second).cuda()

    source = compile_source(Offloading(8, 8).cuda(), (torch.randn(4, 8, device="cuda"),), kernels="aten").source
    assert not re.search(r'"cpu".*non_blocking=True|copy_\(.*True', source)


def test_memory_that_a_kernel_takes_only_at_its_first_run_is_not_measured(monkeypatch):
    def autotuning(kernel, *args):
        if kernel not in tuned:
            tuned.add(kernel)
            torch.empty(2**26, device="cuda")
        return compiled(kernel, *args)

    model, x, compiled, tuned = Net(depth=1).cuda(), images(16, 16).cuda(), Kernel.compiled, set()
    made = compile_source(model, (x,), kernels="fused")
    monkeypatch.setattr(Kernel, "compiled", autotuning)
    assert verify_program(made.planner.trace, made.module(), True, made.plan.peak, made.planner.eager_peak).peak < 2**28
    assert tuned


def test_a_rounding_that_differs_only_now_and_then_is_allowed():
    @torch.library.custom_op("tests::rarely", mutates_args=())
    def rarely(x: torch.Tensor) -> torch.Tensor:
        x = x.clone()
        x[0, 0] *= 1 + 2**-7 * (next(calls) == 1)
        return x

    class Flaky(nn.Linear):
        def forward(self, x):
            return rarely(super().forward(x))

    rarely.register_fake(torch.empty_like)
    rarely.register_autograd(lambda ctx, grad: grad)
    calls = itertools.count()  # the original runs first, then the generated code
    model, x = Flaky(8, 8).cuda().bfloat16(), torch.randn(4, 8, device="cuda").bfloat16()
    assert "own noise" in str(compile_source(model, (x,), kernels="aten").verdict)


def test_what_was_measured_under_cudnn_benchmark_stays_in_this_process(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADCKPT_CACHE_DIR", str(tmp_path))
    for benchmark in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
        gradckpt.compile(nn.Linear(8, 8).cuda(), (torch.randn(4, 8, device="cuda"),), kernels="aten")
        assert any(tmp_path.iterdir()) != benchmark
