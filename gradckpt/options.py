"""What the user asked for."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from gradckpt.errors import GradckptError
from gradckpt.units import Budget, parse_budget, parse_bytes, parse_slowdown

_CHOICES = {"backward": ("scheduled", "autograd"), "kernels": ("auto", "aten", "fused")}


@dataclass(frozen=True)
class Options:
    budget: Budget | None = None
    slowdown: float | None = None
    backward: str = "scheduled"
    kernels: str = "auto"
    reserve: int | None = None

    @classmethod
    def parse(
        cls,
        budget: int | str | None = None,
        slowdown: float | str | None = None,
        backward: str = "scheduled",
        kernels: str = "auto",
        reserve: int | str | None = None,
    ) -> Self:
        for name, value in [("backward", backward), ("kernels", kernels)]:
            if value not in _CHOICES[name]:
                raise GradckptError(f"{name} cannot be {value!r}", hint=f"choose {' or '.join(_CHOICES[name])}")
        if budget is not None and slowdown is not None:
            raise GradckptError("a budget and a slowdown were both given", hint="give the one that matters more")
        if (backward, kernels) == ("autograd", "fused"):
            raise GradckptError("fused kernels need the scheduled backward", hint="leave out one of the two options")
        return cls(
            None if budget is None else parse_budget(budget),
            None if slowdown is None else parse_slowdown(slowdown),
            backward,
            kernels,
            None if reserve is None else parse_bytes(reserve),
        )

    def as_literals(self) -> dict[str, Any]:
        """The arguments of `parse`."""
        slowdown = None if self.slowdown is None else f"{100 * self.slowdown:.6f}%"
        return vars(self) | {"budget": self.budget and str(self.budget), "slowdown": slowdown}

    def fused_on(self, device: torch.device) -> bool:
        return self.kernels == "fused" or (self.kernels, self.backward, device.type) == ("auto", "scheduled", "cuda")
