"""A method is one way to run the step, with what is predicted of it. These are eager's and gradckpt's own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn

from gradckpt.options import Options
from gradckpt.plan.schedule import Plan
from gradckpt.planner import Planner
from gradckpt.profiling.subject import Subject
from gradckpt.record import Record, outline
from gradckpt.runtime import CheckpointedModule, load_source
from gradckpt.runtime.module import running_originals
from gradckpt.runtime.variants import OWN_TEXT, Variant
from gradckpt.units import format_bytes


@dataclass(eq=False)
class Method:
    name: str
    forward: Callable
    plan: Plan | None = None
    time_ratio: float | None = None  # predicted, against eager
    new_forwards: Mapping[nn.Module, Callable] = field(default_factory=dict)  # for parts of the model, during a step
    compiles: bool = False  # whether its first step builds kernels
    note: str = ""


@contextmanager
def replaced_forwards(new_forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
    own = {module: vars(module)["forward"] for module in new_forwards if "forward" in vars(module)}
    try:
        for module, forward in new_forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in new_forwards:
            vars(module).pop("forward", None)
        for module, forward in own.items():
            vars(module)["forward"] = forward


def original_forward(model: nn.Module) -> Callable:
    return running_originals()(lambda *args, **kwargs: model.forward(*args, **kwargs))


def eager(subject: Subject) -> Method:
    return Method("eager", original_forward(subject.model), subject.eager_plan, time_ratio=1.0)


def name_for(options: Options) -> str:
    if options.slowdown is not None:
        return f"gradckpt:{options.slowdown:+.0%}"
    return f"gradckpt:{options.budget}" if options.budget else "gradckpt"


def compiled(subject: Subject, name: str, options: Options) -> Method:
    """The text that `compile` would write. Verifying it, which costs several steps, is left to `compile`."""
    planner = Planner(subject.trace, options)
    plan = planner.plan()
    method = _running(load_source(planner.emit(plan))(subject.model), name, planner, plan)
    if planner.budget and plan.peak > planner.budget:
        method.note = f"no plan was found within {format_bytes(planner.budget)}, so this is the leanest"
    return method


def generated(subject: Subject, name: str, module: CheckpointedModule) -> Method:
    """Whatever an already compiled module would run for this step."""
    program, planner, plan = program_of(subject, module)
    method = _running(program, name, planner, plan)
    if program.record["setting"] != module.record["setting"] and module.record["setting"]:
        method.note = f"made for {module.record['setting']}, and specialised for these inputs"
    return method


def program_of(subject: Subject, module: CheckpointedModule) -> tuple[CheckpointedModule, Planner, Plan]:
    # A fresh instance, so that the caller's learns no variants from us.
    program = type(module)(subject.model)
    record = Record.read(program.record)
    if not subject.prober.gave_up:
        chosen = program._gradckpt_variants.specialiser.program_for(subject.trace)
        program = program if chosen is OWN_TEXT else chosen
        record = Record.read(program.record)
    carries_over = record.outline == outline(subject.trace)
    planner = Planner(subject.trace, record.options, cuts=record.plan["cuts"] if carries_over else None)
    return program, planner, (carries_over and planner.reuse(record.plan)) or planner.plan()


def _running(module: CheckpointedModule, name: str, planner: Planner, plan: Plan) -> Method:
    module._gradckpt_variants.add(planner.trace.call, Variant(planner.trace.binding, OWN_TEXT))
    return Method(name, module.forward, plan, plan.seconds / planner.eager_seconds, compiles=planner.fused)
