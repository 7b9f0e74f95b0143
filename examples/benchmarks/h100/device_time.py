"""What the calls of a dry run would cost an H100. It shares nothing with the planner's own model of time.

Convolutions of ResNet-50's shapes come from a table measured on an H100 with torch 2.11, at batch 256 in bf16. Every
other call takes as long as its arithmetic, or as moving the tensors that it is given.
"""

import csv
import ctypes
import math
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

BANDWIDTH, FLOPS, ATTENTION_FLOPS = 2.75e12, 620e12, 300e12
LAUNCH, CONVOLUTION_LAUNCH = 2.5e-6, 8e-6
LEAST_CHANNELS = 48  # fitted to the table's convolution of three
# Over all of a call's tensors. The batch norms' are fitted to the table.
PASSES = {
    "native_batch_norm": 3,
    "native_batch_norm_backward": 2,
    "max_pool2d_with_indices": 3,
    "max_pool2d_with_indices_backward": 4,
}
DIRECTIONS, TABLE_BATCH = ("conv", "input_grad", "weight_grad"), 256
KEY = ("in_channels", "out_channels", "kernel", "stride", "in_size")
with Path(__file__).with_name("resnet50-ops.csv").open() as file:
    TABLE = {tuple(int(row[name]) for name in KEY): row for row in csv.DictReader(file)}


def launches():
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "launches").value


def measured(direction, x, weight, stride, unit):
    row = TABLE.get((x[1], weight[0], weight[2], stride, x[2])) if x[1] == weight[1] else None
    return row and float(row[f"{DIRECTIONS[direction]}_{unit}"])


def convolution_workspace(direction, x, weight, stride):
    """The table's one large workspace is a copy of the images, padded to eight channels."""
    padded_sample = 8 * x[2] * x[3] * 2 * (x[1] == 3)
    fixed = (measured(direction, x, weight, stride, "workspace_mib") or 0) * 2**20 - TABLE_BATCH * padded_sample
    return int(max(fixed, 0)) + x[0] * padded_sample


def moving(*values):
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return sum(math.prod(n for n, step in zip(t.shape, t.stride()) if step) * t.itemsize for t in tensors) / BANDWIDTH


def convolving(direction, x, weight, result, stride):
    if milliseconds := measured(direction, x.shape, weight.shape, stride[0], "ms"):
        return CONVOLUTION_LAUNCH + (milliseconds / 1e3 - CONVOLUTION_LAUNCH) * len(x) / TABLE_BATCH
    work = 2 * result.numel() * max(weight.shape[1], LEAST_CHANNELS) * math.prod(weight.shape[2:])
    return CONVOLUTION_LAUNCH + max(work / FLOPS, moving(x, result))


def call_seconds(name, args, result, kernels):
    if name in ("convolution", "_convolution"):
        x, weight, bias, stride, _, _, transposed = args[:7]
        sides = (1, result, weight, x) if transposed else (0, x, weight, result)
        return convolving(*sides, stride) + 2 * moving(result) * (bias is not None)
    if name == "convolution_backward":
        (gradient, x, weight, _, stride), wanted = args[:5], args[10]
        parts = [*(convolving(direction, x, weight, gradient, stride) for direction in (1, 2)), moving(gradient)]
        return sum(part for part, is_wanted in zip(parts, wanted) if is_wanted)
    if name in ("mm", "addmm", "bmm"):
        return LAUNCH + max(2 * result.numel() * args[-1].shape[-2] / FLOPS, moving(args, result))
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        work = (10 if backward else 4) * args[backward].numel() * args[backward + 1].shape[-2]
        return max(work / ATTENTION_FLOPS, 1.5 * moving(args, result))
    read = args[1:] if name in ("copy_", "fill_", "zero_") else args
    return kernels * LAUNCH + PASSES.get(name, 1) * moving(read, result)


class Clock(TorchDispatchMode):
    seconds = 0.0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = launches()
        result = op(*args, **(kwargs or {}))
        if kernels := launches() - before:
            self.seconds += call_seconds(op.overloadpacket.__name__, args, result, kernels)
        return result


def device_seconds(step):
    run = CachingAutotuner.run

    def run_triton(kernel, *args, **kwargs):
        read_and_written = [arg for arg, name in zip(args, kernel.fn.arg_names) if name.startswith("in_out")]
        clock.seconds += LAUNCH + moving(args, read_and_written)
        return run(kernel, *args, **kwargs)

    with mock.patch.object(CachingAutotuner, "run", run_triton), Clock() as clock:
        step()
    return clock.seconds
