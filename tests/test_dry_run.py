"""The CUDA path with no GPU: its ops, layouts and memory are real, but its values are not. See `dry_run.py`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradckpt
from gradckpt.measure.memory import peak_bytes
from gradckpt.options import Options
from gradckpt.planner import Planner
from gradckpt.trace import trace_step

DRY_RUN = Path(__file__).parents[1] / "examples/benchmarks/h100/dry_run.py"
CAN_RUN = sys.platform == "linux" and (torch.version.cuda or "").startswith("13.")


class Encoder(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.TransformerEncoderLayer(64, 2, 256, batch_first=True) for _ in range(4)))


class Stem(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(8, 64, 3, padding=1, bias=False),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(64, 8, 1, bias=False),
        )


def step_memory(model, x):
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            result = model(x)
        result.sum().backward()

    step()
    return peak_bytes(step, x.device)


def assert_budget_holds(model, x, share, **options):
    budget = int(share * step_memory(model, x))
    with torch.autocast("cuda", torch.bfloat16):
        fast = gradckpt.compile(model, (x,), budget=budget, **options)
    assert 0 < step_memory(fast, x) <= budget


def attention():
    for backward in ("scheduled", "autograd"):
        x = torch.empty(512, 512, 64, device="cuda")
        assert_budget_holds(Encoder().cuda(), x, 0.6, backward=backward, kernels="aten")


def fused_stem():
    x = torch.empty(256, 8, 112, 112, device="cuda", memory_format=torch.channels_last)
    model = Stem().to("cuda", memory_format=torch.channels_last)
    assert_budget_holds(model, x, 0.6)
    # A slowdown is against eager's own batch norm, which is far slower than the split one.
    with torch.autocast("cuda", torch.bfloat16):
        trace = trace_step(model, (x,))
    fused, plain = (Planner(trace, Options(kernels=kernels)).eager_seconds for kernels in ("fused", "aten"))
    assert fused == pytest.approx(plain, rel=0.05)


def a_nearly_full_device():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(24))).cuda()
    x, budget = torch.empty(2**18, 256, device="cuda"), 2**30
    torch.cuda.set_per_process_memory_fraction((x.nbytes + 1.25 * budget) / torch.cuda.mem_get_info()[1])
    with torch.autocast("cuda", torch.bfloat16):
        fast = gradckpt.compile(model, (x,), budget=budget, kernels="aten", reserve=0)
    assert step_memory(fast, x) <= budget


@pytest.mark.skipif(not CAN_RUN, reason="needs the CUDA 13 build of torch for Linux")
@pytest.mark.parametrize("case", [attention, fused_stem, a_nearly_full_device])
def test_the_budget_holds_in_cudas_allocator(case, tmp_path):
    environment = os.environ | {"DRY_RUN_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    subprocess.run([sys.executable, DRY_RUN, __file__, case.__name__], env=environment, check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
