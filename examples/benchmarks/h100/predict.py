"""Predicts a torchvision model on an H100, with bf16 autocast and channels-last. Run it through `dry_run.py`."""

import time
from functools import partial

import torch
import torchvision
import typer
from device_time import device_seconds

from gradckpt.compiler import compile_source
from gradckpt.measure.memory import peak_bytes
from gradckpt.planner import eager_plan
from gradckpt.profiling.blocks import Structure
from gradckpt.profiling.methods import replaced_forwards
from gradckpt.profiling.peers import around_blocks, around_chains
from gradckpt.trace import trace_step

autocast = partial(torch.autocast, "cuda", torch.bfloat16)


def train(forward, images, labels):
    with autocast():
        loss = torch.nn.functional.cross_entropy(forward(images), labels)
    loss.backward()


def host_seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main(name: str, methods: list[str], batch: int = 256, size: int = 224, kernels: str = "auto") -> None:
    """A method is eager, blocks, compile, compile-blocks, a budget, or `half` of what the method before it took."""
    model = torchvision.models.get_model(name).to("cuda", memory_format=torch.channels_last)
    images = torch.empty(batch, 3, size, size, device="cuda", memory_format=torch.channels_last)
    labels = torch.zeros(batch, dtype=torch.long, device="cuda")
    with autocast():
        structure = Structure(model, eager_plan(trace_step(model, (images,)), None))
    stem = around_chains(structure) if isinstance(model, torchvision.models.ResNet) else {}
    blocks, peak = around_blocks(structure) | stem, 0
    for method in methods:
        start, planned = time.perf_counter(), ""
        if method in ("eager", "blocks"):
            forward = model
        elif method.startswith("compile"):
            torch.compiler.reset()
            forward = torch.compile(model, dynamic=False)
        else:
            with autocast():
                budget = peak // 2 if method == "half" else method
                compilation = compile_source(model, (images,), budget=budget, kernels=kernels)
            forward, planned = compilation.module(), f", planned for {compilation.plan.peak / 2**20:.0f} MiB"
        step = partial(train, forward, images, labels)
        with replaced_forwards(blocks if method.endswith("blocks") else {}):
            step()
            set_up, peak = time.perf_counter() - start, peak_bytes(step, images.device)
            device, host = device_seconds(step), min(host_seconds(step) for _ in range(20))
        times = f"device {device * 1e3:5.1f} ms, host {host * 1e3:4.1f} ms, set-up {set_up:.0f} s"
        print(f"{name} {method:14} {peak / 2**20:6.0f} MiB, {times}{planned}", flush=True)


if __name__ == "__main__":
    typer.run(main)
