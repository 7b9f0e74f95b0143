"""Compiles again, at run time, for a setting that a generated file was not made for."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from gradckpt import torch_private
from gradckpt.errors import pointing_at
from gradckpt.log import log
from gradckpt.measure.cache import machine_key
from gradckpt.measure.room import release_cached
from gradckpt.options import Options
from gradckpt.parts import suggesting_parts
from gradckpt.record import Record, fingerprint, outline
from gradckpt.runtime import load_source
from gradckpt.runtime.variants import ORIGINAL, OWN_TEXT, Variant
from gradckpt.trace import Trace, trace_step
from gradckpt.units import format_bytes

_MOST_PROGRAMS = 32


class Specialiser:
    def __init__(self, model: torch.nn.Module, record: dict[str, Any]) -> None:
        self.model, self.own = model, Record.read(record)
        self._programs: OrderedDict[tuple[str, str], Any] = OrderedDict()
        self._plans: OrderedDict[str, dict] = OrderedDict({self.own.outline: self.own.plan})

    def specialise(self, args: Sequence, kwargs: dict) -> Variant:
        with pointing_at(self.model), torch_private.isolated():
            with suggesting_parts(self.model, args, kwargs):
                trace = trace_step(self.model, args, kwargs)
            return Variant(trace.binding, self.program_for(trace))

    def program_for(self, trace: Trace) -> Any:
        if not trace.needs_gradients:
            return ORIGINAL
        key = fingerprint(trace), machine_key(trace.device)
        if key == (self.own.graph, self.own.machine):
            return OWN_TEXT
        return _remember(self._programs, key, self._programs.get(key) or self._compile(trace, key[0]))

    def _compile(self, trace: Trace, graph: str) -> Any:
        # The planner brings in numba, which training in the file's own setting never needs.
        from gradckpt.compiler import compile_trace
        from gradckpt.planner import Planner

        options = self.own.options
        stored = self._plans.get(outline(trace))
        if stored:
            planner = Planner(trace, options, cuts=stored["cuts"])
            plan = planner.reuse(stored)
            is_promised = graph == self.own.graph or _is_in_bytes(options)
            if plan and not (is_promised and plan.peak > (planner.budget or plan.peak)):
                if graph == self.own.graph and planner.record(plan).plan == self.own.plan:
                    return OWN_TEXT
                log.info(f"gradckpt: specialised for {planner.setting} with the same plan, {format_bytes(plan.peak)}")
                return load_source(planner.emit(plan))(self.model)
        strict = _is_in_bytes(options) or not (self.own.graph or self._programs)
        compilation = compile_trace(trace, options, None, log.debug, strict)
        _remember(self._plans, outline(trace), compilation.planner.record(compilation.plan).plan)
        peak = format_bytes(compilation.plan.peak)
        log.info(f"gradckpt: specialised for {compilation.planner.setting} with a new plan, {peak}")
        program = compilation.checkpointed(self.model)
        del compilation
        release_cached(trace.device)
        return program


def _is_in_bytes(options: Options) -> bool:
    """Only such a budget is a promise about every setting: a frozen model has little left to take a share of."""
    return bool(options.budget and options.budget.bytes)


def _remember(recent: OrderedDict, key: Any, value: Any) -> Any:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _MOST_PROGRAMS:
        recent.popitem(last=False)
    return value
