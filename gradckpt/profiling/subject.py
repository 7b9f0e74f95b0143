"""The training step under study: one trace of it, and eager's plan to compare everything with."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from gradckpt import graph as g
from gradckpt.errors import GradckptError
from gradckpt.options import Options
from gradckpt.plan.problem import Problem
from gradckpt.plan.schedule import Expander, Plan
from gradckpt.planner import Planner
from gradckpt.profiling.room import CarefulProber
from gradckpt.rewrite.single_assignment import single_assignment
from gradckpt.runtime import original_of
from gradckpt.trace import Trace, trace_step

UNMEASURED = "one op is too large to try on this machine, so predictions leave out workspaces"


def call_arguments(model: object, args: Sequence | torch.Tensor) -> Sequence:
    if not isinstance(model, torch.nn.Module):
        raise GradckptError(f"the model must be an nn.Module, not a {type(model).__name__}", hint="pass an instance")
    return args if isinstance(args, tuple | list) else (args,)


class Subject:
    def __init__(self, model: torch.nn.Module, args: Sequence, kwargs: dict[str, Any] | None, options: Options) -> None:
        self.model, self.args, self.kwargs, self.options = original_of(model), args, kwargs, options
        self.trace = trace_step(self.model, args, kwargs, prober=self._new_prober)
        self.device = self.trace.device
        if not self.trace.needs_gradients:
            raise GradckptError(
                f"no output of {type(self.model).__name__} needs a gradient, so there is no training step to study",
                hint="unfreeze a parameter, or pass an input that requires a gradient",
            )

    def _new_prober(self, device: torch.device) -> CarefulProber:
        self.prober = CarefulProber(device)
        return self.prober

    @property
    def setting(self) -> str:
        return Planner(self.trace, self.options).setting

    @cached_property
    def eager_plan(self) -> Plan:
        return self._as_autograd_runs(self.trace)

    def plan_as_it_stands(self) -> Plan:
        """What autograd would do with the model as it is now, with any checkpoints that have been put in."""
        # In training, autocast's cache is gone by the time of a replay, which then casts the weights again.
        with torch.autocast(self.device.type, enabled=torch.is_autocast_enabled(self.device.type), cache_enabled=False):
            trace = trace_step(self.model, self.args, self.kwargs, prober=lambda _: self.prober)
        return self._as_autograd_runs(trace)

    def _as_autograd_runs(self, trace: Trace) -> Plan:
        graph = single_assignment(trace)
        g.remove_unused(graph)
        return Expander(Problem(graph, [], trace.device, self.options.reserve, by_autograd=True)).keep_all()
