"""What `fit` found."""

from dataclasses import dataclass, field

import torch

from gradckpt.profiling.footprint import Footprint
from gradckpt.profiling.text import NO_FIGURE, duration, lines_of, table
from gradckpt.profiling.timing import Estimate, noise_warning
from gradckpt.units import format_bytes


@dataclass
class Answer:
    method: str
    batch: int = 0  # 0 if not even one sample fits
    total_bytes: int = 0  # at that batch, or at the smallest if none fits
    step_bytes: int = 0
    run_at: int = 0  # the batch that was run and timed; the rest is measured if this is `batch`, else predicted
    round_seconds: list[float] = field(default_factory=list)
    note: str = ""

    @property
    def sample_seconds(self) -> Estimate | None:
        return Estimate.of([seconds / self.run_at for seconds in self.round_seconds]) if self.round_seconds else None

    def row(self) -> list[str]:
        if not self.batch:
            return [self.method, "none", *[NO_FIGURE] * 4]
        how = "measured" if self.run_at == self.batch else "predicted"
        time = self.sample_seconds
        cost = [duration(time.median, time.spread), str(self.run_at)] if time else [NO_FIGURE] * 2
        sizes = format_bytes(self.step_bytes), f"{format_bytes(self.total_bytes)} {how}"
        return [self.method, str(self.batch), *sizes, *cost]


@dataclass
class Fit:
    model: str
    device: torch.device
    memory: int
    optimizer: str
    footprint: Footprint
    answers: list[Answer]

    def __str__(self) -> str:
        footprint = self.footprint
        optimizer = {"adam": "Adam's moments", "sgd": "SGD's momentum"}.get(self.optimizer, "")
        resident = {
            "Weights and buffers": footprint.weights,
            "Gradients": footprint.gradients,
            optimizer: footprint.optimizer_state,
            "CUDA context": footprint.context,
            "Left for the batch and the step": self.memory - footprint.resident,
        }
        headings = [
            "\nMethod",
            "Largest\nbatch",
            "Step\nmemory",
            "\nAll memory",
            "Time a sample,\nmeasured",
            "at a\nbatch of",
        ]
        scope = " of tensors, not counting Python and its libraries" * (self.device.type == "cpu")
        times = {answer.method: answer.round_seconds for answer in self.answers if answer.round_seconds}
        blocks = [
            [f"{self.model} on {self.device.type}, in {format_bytes(self.memory)}{scope}"],
            table(["", ""], ([label, format_bytes(nbytes)] for label, nbytes in resident.items() if nbytes)),
            table(headings, map(Answer.row, self.answers)),
            [f"{answer.method}: {answer.note}" for answer in self.answers if answer.note],
            list(filter(None, [self._conclusion(), noise_warning(times)])),
        ]
        return "\n\n".join(map(lines_of, filter(None, blocks)))

    def _conclusion(self) -> str:
        eager, ours = self.answers
        if not (eager.batch and ours.batch):
            return ""
        before, after = eager.sample_seconds, ours.sample_seconds
        cost = f", at {after.median / before.median:.2f} times the time a sample" if before and after else ""
        return f"{ours.method} fits {ours.batch / eager.batch:.1f} times eager's batch{cost}."
