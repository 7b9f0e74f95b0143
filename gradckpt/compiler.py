"""The pipeline: trace, rewrite, plan, emit, verify."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradckpt.errors import GradckptError, pointing_at
from gradckpt.log import log
from gradckpt.options import Options
from gradckpt.parts import suggesting_parts
from gradckpt.plan.schedule import Plan
from gradckpt.planner import Planner
from gradckpt.runtime import CheckpointedModule, load_source, original_of
from gradckpt.runtime.variants import OWN_TEXT, Variant
from gradckpt.trace import Trace, trace_step
from gradckpt.units import format_bytes
from gradckpt.verify import Verdict, verify_program

_ATTEMPTS = 4


@dataclass
class Compilation:
    planner: Planner
    plan: Plan
    source: str
    checkpointed: type[CheckpointedModule]
    verdict: Verdict

    @property
    def summary(self) -> str:
        planner, plan = self.planner, self.plan
        share = self.verdict.peak / max(planner.eager_peak, 1)
        rows = [
            ("", "original", "compiled"),
            ("Step memory, predicted", format_bytes(planner.eager_peak), format_bytes(plan.peak)),
            ("Step memory, measured", "not run", format_bytes(self.verdict.peak)),
            ("Step time, predicted", "1.00", f"{plan.seconds / planner.eager_seconds:.2f}"),
            ("Matrix arithmetic, counted", "1.00", f"{plan.work / planner.eager_work if planner.eager_work else 1:.2f}"),
        ]
        table = "\n".join(f"{label:28}{original:12}{compiled}" for label, original, compiled in rows)
        return f"{table}\n\n{share:.0%} of the original's memory, {planner.setting}"

    def module(self) -> CheckpointedModule:
        trace = self.planner.trace
        module = self.checkpointed(trace.model)
        module._gradckpt_variants.add(trace.call, Variant(trace.binding, OWN_TEXT))
        return module


def compile(
    model: torch.nn.Module,
    args: Sequence | torch.Tensor,
    kwargs: dict[str, Any] | None = None,
    *,
    budget: int | str | None = None,
    slowdown: float | str | None = None,
    backward: str = "scheduled",
    kernels: str = "auto",
    reserve: int | str | None = None,
) -> CheckpointedModule:
    """A drop-in for `model` that trains in less memory, planned for `model(*args, **kwargs)` under the caller's autocast.

    `budget` is bytes, "2GiB", "25%" of eager's step memory, or "min". `slowdown`, such as "10%", asks instead for the
    leanest plan within that much time over eager. With neither, the plan is at the knee of the curve. `reserve` is
    the memory to set aside for the loss, by default three times the largest output.
    """
    options = {"budget": budget, "slowdown": slowdown, "backward": backward, "kernels": kernels, "reserve": reserve}
    compilation = compile_source(model, args, kwargs, **options)
    log.info(f"\n{compilation.summary}")
    return compilation.module()


def compile_source(
    model: torch.nn.Module,
    args: Sequence | torch.Tensor,
    kwargs: dict[str, Any] | None = None,
    *,
    made_from: dict | None = None,
    **options: Any,
) -> Compilation:
    """What `compile` does, with the generated text and the plan."""
    if not isinstance(model, torch.nn.Module):
        raise GradckptError(f"the model must be an nn.Module, not a {type(model).__name__}", hint="pass an instance")
    model, args = original_of(model), args if isinstance(args, tuple | list) else (args,)
    with pointing_at(model):
        parsed = Options.parse(**options)
        with suggesting_parts(model, args, kwargs):
            trace = trace_step(model, args, kwargs)
        if not trace.needs_gradients:
            raise GradckptError(
                f"no output of {type(model).__name__} needs a gradient, so there is no backward pass to plan",
                hint="unfreeze a parameter, or pass an input that requires a gradient",
            )
        return compile_trace(trace, parsed, made_from, log.info)


def compile_trace(
    trace: Trace, options: Options, made_from: dict | None, report: Callable[[str], None], strict: bool = True
) -> Compilation:
    """Without `strict`, a budget that cannot be met gives the leanest plan."""
    planner = Planner(trace, options)
    report(f"Traced    {planner.setting}: {planner.traced_ops} ops in forward and backward")
    budget = planner.budget
    plan = planner.plan()
    for attempt in range(_ATTEMPTS):
        if strict and budget and plan.peak > budget:
            raise planner.refusal(plan, plan.peak)
        replays = sum(len(plan.replays(segment)) for segment in range(plan.problem.segments))
        report(f"Planned   {plan.problem.segments} segments, {replays} ops replayed, {format_bytes(plan.peak)} predicted")
        source = planner.emit(plan, made_from)
        checkpointed = load_source(source)
        verdict = verify_program(trace, checkpointed(trace.model), planner.fused, planner.eager_peak)
        report(f"Verified  {verdict}")
        if not budget or verdict.peak <= budget:
            break
        # The budget is a promise about the measured peak, so plan again with the error taken off.
        leaner = planner.plan(max(int(plan.peak * budget / verdict.peak * 0.995), 1))
        if leaner.peak >= plan.peak or attempt == _ATTEMPTS - 1:
            if strict:
                raise planner.refusal(plan, verdict.peak)
            break
        plan = leaner
    return Compilation(planner, plan, source, checkpointed, verdict)
