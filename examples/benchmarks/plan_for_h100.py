"""Predicts a torchvision model on an H100 (bf16 autocast, channels-last) on a machine that has none.

Convolutions of ResNet-50's shapes take their times and workspaces from a table measured on an H100 with torch 2.11.
Everything else is modelled from arithmetic and memory bandwidth. Nothing is run, so every figure is a prediction.
"""

import csv
from pathlib import Path

import torch
import torchvision
import typer

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.measure import time_model
from gradckpt.measure.probe import Estimator
from gradckpt.options import Options
from gradckpt.planner import Planner, eager_plan
from gradckpt.profiling.blocks import Structure
from gradckpt.profiling.methods import replaced_forwards
from gradckpt.profiling.peers import around_blocks, around_chains
from gradckpt.trace import trace_step

TABLE_BATCH = 256
KEY = ("in_channels", "out_channels", "kernel", "stride", "in_size")
with Path(__file__).with_name("h100-resnet50-ops.csv").open() as file:
    TABLE = {tuple(int(row[name]) for name in KEY): row for row in csv.DictReader(file)}


def measured_cost(op):
    """The seconds and workspace of a convolution or of its backward, or None if the table lacks its shape."""
    if op.target is ops.aten.convolution_backward.default:
        (x, weight), stride = op.args[1:3], op.args[4]
        kinds = [kind for kind, wanted in zip(["input_grad", "weight_grad"], op.args[10]) if wanted]
    elif op.target in ops.CONVOLUTIONS:
        weight, stride = op.args[1], op.args[3]
        x, kinds = (op, ["input_grad"]) if op.args[6] else (op.args[0], ["conv"])
    else:
        return None
    batch, channels, _, size = g.spec(x).shape
    filters, _, kernel, _ = g.spec(weight).shape
    row = TABLE.get((channels, filters, kernel, stride[0], size)) if g.spec(weight).shape[1] == channels else None
    # The table's one large workspace is a copy of the images, padded to eight channels.
    padded = g.nbytes(x) * 8 // 3 if channels == 3 else 0
    if row is None:
        return time_model.op_seconds(time_model.CUDA, op), padded
    workspace = max(float(row[f"{kind}_workspace_mib"]) for kind in kinds) * 2**20
    workspace += padded * (1 - TABLE_BATCH / batch)
    return sum(float(row[f"{kind}_ms"]) for kind in kinds) / 1e3 * batch / TABLE_BATCH, int(workspace)


def apply_table(problem):
    for recipe in problem.recipes:
        costs = {op: cost for op in recipe.members if (cost := measured_cost(op))}
        slower = time_model.SMALLER_CALLS if recipe.tiling else 1
        for op, (seconds, _) in costs.items():
            recipe.seconds += slower * (seconds - time_model.op_seconds(time_model.CUDA, op))
        workspace = max((workspace for _, workspace in costs.values()), default=0)
        by_sample = recipe.tiling and not any(recipe.tiling.dims.values())
        recipe.workspace += workspace // recipe.tiling.count if by_sample else workspace
    return problem


class H100Planner(Planner):
    def new_problem(self):
        return apply_table(super().new_problem())


def main(name: str, budgets: list[str], batch: int = 256, verbose: bool = False) -> None:
    """A budget may also be `half`, of what per-block checkpoints need."""
    model = torchvision.models.get_model(name).to(memory_format=torch.channels_last)
    images = torch.empty(batch, 3, 224, 224, memory_format=torch.channels_last)

    def trace():
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return trace_step(model, (images,), prober=Estimator)

    def with_autograd():
        plan = eager_plan(trace(), None, time_model.CUDA)
        apply_table(plan.problem)
        return plan

    def report(method, plan):
        print(f"{name} {method:8} {plan.peak / 2**20:6.0f} MiB {plan.seconds * 1e3:6.1f} ms")
        if verbose and plan.problem.fused:
            alive = plan.alive_at(int(plan.memory.argmax()))[:6]
            print("  at the peak:", ", ".join(f"{value.meta['name']} {g.nbytes(value) >> 20}" for value in alive))

    report("eager", eager := with_autograd())
    structure = Structure(model, eager)
    stem = around_chains(structure) if isinstance(model, torchvision.models.ResNet) else {}
    with replaced_forwards(around_blocks(structure) | stem):
        report("blocks", blocks := with_autograd())
    step = trace()
    for text in budgets:
        options = Options.parse(blocks.peak // 2 if text == "half" else text, kernels="fused")
        report(text, H100Planner(step, options, hardware=time_model.CUDA).plan())


if __name__ == "__main__":
    typer.run(main)
