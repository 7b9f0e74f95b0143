"""Verifies a plan that leaves no room for the original beside it, by comparing the two at a smaller batch."""

from dataclasses import replace

import torch

from gradckpt.batches import Batches, batch_size
from gradckpt.errors import GradckptError
from gradckpt.measure.room import free_bytes, is_out_of_memory, release_cached
from gradckpt.plan.schedule import Plan
from gradckpt.planner import Planner
from gradckpt.record import outline
from gradckpt.runtime import CheckpointedModule, load_source
from gradckpt.trace import trace_step
from gradckpt.verify.compare import Verdict, measure_program, verify_program, working_bytes

_LEAST_BATCH = 2  # that batch norm trains on


def verify_plan(planner: Planner, plan: Plan, program: CheckpointedModule) -> Verdict:
    """The peak is always that of `program`, at full size."""
    if verdict := _where_there_is_room(planner, plan, program):
        return verdict
    trace = planner.trace
    release_cached(trace.device)
    whole = size = batch_size(trace.call)
    needed, free = plan.peak + working_bytes(trace), free_bytes(trace.device)
    least = max([_LEAST_BATCH, *(_rows_indexed(tensor, whole) for tensor in trace.call.tensors)])
    while (size := size // 2) >= least:
        if needed * size <= free * whole and (verdict := _at_batch(planner, plan, size)):
            return replace(verdict, peak=measure_program(trace, program), batch=size)
    # What is needed is an estimate, and errs high.
    return verify_program(trace, program, planner.fused, plan.peak, planner.eager_peak)


def _rows_indexed(tensor: torch.Tensor, batch: int) -> int:
    """The batch that an input needs if it holds indices into it, as a graph's edges do. On CUDA a miss is fatal."""
    is_index = tensor.dtype in (torch.int32, torch.int64) and tensor.numel()
    return largest + 1 if is_index and (largest := int(tensor.max())) <= batch else 0


def _at_batch(planner: Planner, plan: Plan, size: int) -> Verdict | None:
    """None also where the model runs other ops at that size."""
    model, device = planner.trace.model, planner.trace.device
    try:
        trace = trace_step(model, *Batches(*planner.trace.call.value).of_size(size))
    except GradckptError:
        return None
    if outline(trace) != outline(planner.trace):
        return None
    smaller = Planner(trace, planner.options, cuts=plan.problem.cuts)
    same = smaller.reuse(planner.record(plan).plan)
    verdict = _where_there_is_room(smaller, same, load_source(smaller.emit(same))(model)) if same else None
    del trace, smaller, same
    release_cached(device)
    return verdict


def _where_there_is_room(planner: Planner, plan: Plan, program: CheckpointedModule) -> Verdict | None:
    trace = planner.trace
    if plan.peak + working_bytes(trace) > free_bytes(trace.device):
        return None
    try:
        return verify_program(trace, program, planner.fused, plan.peak, planner.eager_peak)
    except GradckptError as error:
        if is_out_of_memory(error):
            return None
        raise
