"""The training step under study: one trace of it, and eager's plan to compare everything with."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from gradckpt.measure.room import CarefulProber
from gradckpt.options import Options
from gradckpt.plan.schedule import Plan
from gradckpt.planner import Planner, eager_plan
from gradckpt.runtime import original_of
from gradckpt.trace import trace_step

UNMEASURED = "one op is too large to try on this machine, so predictions leave out workspaces"


class Subject:
    def __init__(self, model: torch.nn.Module, args: Sequence, kwargs: dict[str, Any] | None, options: Options) -> None:
        self.model, self.args, self.kwargs, self.options = original_of(model), args, kwargs, options
        self.trace = trace_step(self.model, args, kwargs, prober=self._new_prober)
        self.device = self.trace.device
        self.trace.refuse_without_gradients()

    def _new_prober(self, device: torch.device) -> CarefulProber:
        self.prober = CarefulProber(device)
        return self.prober

    @property
    def setting(self) -> str:
        return Planner(self.trace, self.options).setting

    @cached_property
    def eager_plan(self) -> Plan:
        return eager_plan(self.trace, self.options.reserve)

    def plan_as_it_stands(self) -> Plan:
        """What autograd would do with the model as it is now, with any checkpoints that have been put in."""
        # In training, autocast's cache is gone by the time of a replay, which then casts the weights again.
        with torch.autocast(self.device.type, enabled=torch.is_autocast_enabled(self.device.type), cache_enabled=False):
            trace = trace_step(self.model, self.args, self.kwargs, prober=lambda _: self.prober)
        return eager_plan(trace, self.options.reserve)
