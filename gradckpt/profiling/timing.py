"""Times several methods in turn, so that a change in the machine's load falls on them all."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy

from gradckpt.log import log

NOISY_SPREAD = 0.05
FEWEST_ROUNDS = 3
_MARGIN = 3  # about three standard errors of the median
_MOST_ROUNDS = 25
_ENOUGH_SECONDS = 30


@dataclass(frozen=True)
class Estimate:
    median: float
    spread: float | None  # half the distance from the 10th to the 90th percentile; None for a single sample
    count: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        low, median, high = map(float, numpy.percentile(samples, [10, 50, 90]))
        return cls(median, (high - low) / 2 if len(samples) > 1 else None, len(samples))

    @classmethod
    def of_ratio(cls, samples: Sequence[float], baseline: Sequence[float]) -> Self:
        """Round by round, which cancels a slow drift in the machine's speed."""
        return cls.of([sample / base for sample, base in zip(samples, baseline)])

    def differs_from(self, value: float) -> bool:
        return self.spread is not None and abs(self.median - value) > _MARGIN * self.spread / self.count**0.5


def interleave(steps: Mapping[str, Callable[[], float | None]], rounds: int | None) -> dict[str, list[float]]:
    """The seconds of each step in each round. A step that returns None drops out, and its samples with it.

    Without a number of `rounds`, quick steps get more of them.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    gc.collect()  # or the planner's garbage would be collected in the middle of a step
    for done in range(_MOST_ROUNDS if rounds is None else rounds):
        spent = sum(map(sum, samples.values()))
        if not samples or (rounds is None and done >= FEWEST_ROUNDS and spent * (1 + 1 / done) > _ENOUGH_SECONDS):
            break
        # Each round starts one method later, so that none always comes first.
        names, shift = list(samples), done % len(samples)
        for name in names[shift:] + names[:shift]:
            if (seconds := steps[name]()) is None:
                del samples[name]
            else:
                samples[name].append(seconds)
        if (taken := sum(map(sum, samples.values())) - spent) > 1 or not done:
            log.info(f"Timed     round {done + 1}, {taken:.1f} s")
    return {name: seconds for name, seconds in samples.items() if seconds}


def noise_warning(samples: Mapping[str, Sequence[float]]) -> str:
    """Says which times cannot be trusted, if there are any."""
    if any(len(seconds) < FEWEST_ROUNDS for seconds in samples.values()):
        return f"Fewer than {FEWEST_ROUNDS} rounds are too few to tell how noisy the times are."
    estimates = {name: Estimate.of(seconds) for name, seconds in samples.items()}
    shares = {name: (estimate.spread or 0) / estimate.median for name, estimate in estimates.items()}
    noisy = [name for name, share in shares.items() if share > NOISY_SPREAD]
    if not noisy:
        return ""
    return (
        f"The machine was too noisy to tell close times apart: steps of {', '.join(noisy)} varied by up to "
        f"±{max(shares.values()):.0%}. Memory and work are not affected."
    )
