"""Predicts ResNet-50 on an H100 (batch 256, bf16 autocast, channels-last) on a machine that has none.

Convolutions take their times and workspaces from a table measured on an H100 with torch 2.11. Everything else is
modelled from memory bandwidth. Nothing is run, so every figure is a prediction.
"""

import csv
from pathlib import Path
from typing import Annotated

import torch
import torchvision
import typer

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.measure import time_model
from gradckpt.measure.probe import Estimator
from gradckpt.options import Options
from gradckpt.plan.search import Search
from gradckpt.planner import Planner
from gradckpt.trace import trace_step
from gradckpt.units import parse_budget

MEASURED_EAGER_MIB, MEASURED_EAGER_MS = 10_850, 64
_KEY = ("in_channels", "out_channels", "kernel", "stride", "in_size")


def measured_cost(op, table):
    """The seconds and workspace of a convolution or of half its backward."""
    if op.target in ops.CONVOLUTIONS and op.args[6]:
        kind, x, weight, stride = "input_grad", op, op.args[1], op.args[3]
    elif op.target in ops.CONVOLUTIONS:
        kind, (x, weight), stride = "conv", op.args[:2], op.args[3]
    else:
        kind, (x, weight), stride = "input_grad" if op.args[10][0] else "weight_grad", op.args[1:3], op.args[4]
    filters, channels, size, _ = g.spec(weight).shape
    row = table[channels, filters, size, stride[0], g.spec(x).shape[-1]]
    return float(row[f"{kind}_ms"]) / 1e3, int(float(row[f"{kind}_workspace_mib"]) * 2**20)


def main(budgets: Annotated[list[str], typer.Argument()], verbose: bool = False) -> None:
    with Path(__file__).with_name("h100-resnet50-ops.csv").open() as file:
        table = {tuple(int(row[name]) for name in _KEY): row for row in csv.DictReader(file)}
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images = torch.empty(256, 3, 224, 224, memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        trace = trace_step(model, (images,), prober=Estimator)
    planner = Planner(trace, Options(kernels="fused"), hardware=time_model.CUDA)
    for recipe in planner.problem.recipes:
        for op in recipe.members:
            if time_model.flops(op) and "convolution" in ops.name_of(op.target):
                seconds, workspace = measured_cost(op, table)
                recipe.seconds += seconds - time_model.op_seconds(time_model.CUDA, op)
                recipe.workspace += workspace // (recipe.tiling.count if recipe.tiling else 1)
    print(f"eager: {planner.eager_peak / 2**20:.0f} MiB predicted, {MEASURED_EAGER_MIB} MiB measured")
    for text in budgets:
        budget = parse_budget(text)
        limit = budget.bytes or (budget.share and int(budget.share * MEASURED_EAGER_MIB * 2**20))
        plan = Search(planner.problem).within(limit) if limit else Search(planner.problem).leanest()
        milliseconds = plan.seconds * 1e3
        share = milliseconds / MEASURED_EAGER_MS
        print(f"{text:8} {plan.peak / 2**20:6.0f} MiB {milliseconds:5.1f} ms, {share:.2f} of eager's measured time")
        if verbose:
            print("  at the peak:", *(value.meta["name"] for value in plan.alive_at(int(plan.memory.argmax()))[:6]))


if __name__ == "__main__":
    typer.run(main)
