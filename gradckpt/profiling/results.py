"""What `profile` found."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gradckpt.files import write_file
from gradckpt.profiling.breakdown import Breakdown
from gradckpt.profiling.request import JSON_FORMAT, is_profile_html, is_profile_json
from gradckpt.profiling.text import NO_FIGURE, count_of, duration, lines_of, size_or_dash, table, with_spread
from gradckpt.profiling.timing import Estimate

JSON_VERSION = 1
GIVEN = "gradckpt:given"  # the method of a module or file that was compiled before
MEASURED, TOO_LARGE, FAILED = "measured", "does not fit", "failed"


@dataclass
class Run:
    """One method's row. A figure is measured unless its name says otherwise, and None where there is none."""

    method: str
    status: str = MEASURED
    note: str = ""
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    step_seconds: float | None = None
    step_seconds_spread: float | None = None
    time_ratio: float | None = None
    time_ratio_spread: float | None = None
    predicted_time_ratio: float | None = None
    replayed_work: float | None = None  # counted: matrix arithmetic beyond eager's, as a share of eager's
    round_seconds: list[float] = field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        return self.method.startswith("gradckpt")


@dataclass(repr=False)
class Profile:
    setting: str
    environment: dict[str, Any]
    runs: list[Run]  # eager's is the first
    breakdowns: dict[str, Breakdown]  # for each method that has a prediction
    noise: str = ""  # why the times cannot be trusted, if they cannot
    remarks: list[str] = field(default_factory=list)

    def __getitem__(self, method: str) -> Run:
        return {run.method: run for run in self.runs}[method]

    @property
    def conditions(self) -> str:
        rounds = max(len(run.round_seconds) for run in self.runs)
        facts = self.environment
        threads = count_of(facts["threads"], "thread") if facts["device"] == "cpu" else ""
        timing = count_of(rounds, "interleaved round") if rounds else "not timed"
        return ", ".join(filter(None, [facts["device_name"], threads, f"torch {facts['torch']}", timing]))

    def memory_share(self, run: Run) -> float | None:
        """Against eager's measured peak, or its predicted one if eager did not fit."""
        eager = self.runs[0].peak_bytes or self.runs[0].predicted_peak_bytes
        return run.peak_bytes / eager if run.peak_bytes is not None and eager else None

    def comparison(self) -> tuple[list[str], list[tuple[str, ...]]]:
        """The table's headings and rows. A heading's second line says how its figures were had."""
        runs, memory, ratio = self.runs, "Step memory", "Time / eager's"
        columns = {
            ("", "Method"): [run.method for run in runs],
            (memory, "measured"): [size_or_dash(r.peak_bytes) if r.status == MEASURED else r.status for r in runs],
            (memory, "reserved"): [size_or_dash(run.reserved_bytes) for run in runs],
            (memory, "predicted"): [size_or_dash(run.predicted_peak_bytes) for run in runs],
            (memory, "of eager's"): [_percent(self.memory_share(run)) for run in runs],
            ("Step time", "measured"): [duration(run.step_seconds, run.step_seconds_spread) for run in runs],
            (ratio, "measured"): [with_spread(run.time_ratio, run.time_ratio_spread) for run in runs],
            (ratio, "predicted"): [with_spread(run.predicted_time_ratio, None) for run in runs],
            ("Replayed work", "counted"): [_percent(run.replayed_work, "+") for run in runs],
        }
        shown = [key for key, cells in columns.items() if set(cells) != {NO_FIGURE}]
        headings = [f"{what * (what != left)}\n{how}" for (left, _), (what, how) in zip([("", ""), *shown], shown)]
        return headings, list(zip(*(columns[key] for key in shown)))

    @property
    def notes(self) -> list[str]:
        return [*(f"{run.method}: {run.note}" for run in self.runs if run.note), *self.remarks]

    @property
    def featured(self) -> Run:
        """The run to say most about: the given plan, or else the default one or the leanest. Eager's, failing those."""

        def rank(run: Run) -> tuple:
            return run.status != MEASURED, run.method != GIVEN, run.method != "gradckpt", run.predicted_peak_bytes

        planned = [run for run in self.runs if run.is_ours and run.method in self.breakdowns]
        return min(planned, key=rank, default=self.runs[0])

    @property
    def conclusions(self) -> list[str]:
        """The featured run against eager, and against the leanest peer."""
        eager, *others = self.runs
        peers = sorted(
            (run for run in others if run.peak_bytes and not run.is_ours), key=lambda run: run.peak_bytes or 0
        )
        if self.featured is eager or not self.featured.peak_bytes:
            return []
        return [_compared(self.featured, rival) for rival in [eager, *peers[:1]] if rival.peak_bytes]

    def __str__(self) -> str:
        blocks = [
            [self.setting, self.conditions],
            table(*self.comparison()),
            self.notes,
            self.conclusions,
            [self.noise] if self.noise else [],
        ]
        return "\n\n".join(map(lines_of, filter(None, blocks)))

    __repr__ = __str__

    def to_json(self) -> str:
        header = {"format": JSON_FORMAT, "version": JSON_VERSION, "setting": self.setting}
        body = {"environment": self.environment, "noisy": bool(self.noise), "remarks": self.remarks}
        return json.dumps(header | body | {"runs": list(map(asdict, self.runs))}, indent=2, allow_nan=False) + "\n"

    def to_html(self) -> str:
        # Plotly takes a while to import.
        from gradckpt.profiling.report import render

        return render(self)

    def write_json(self, path: str | os.PathLike) -> None:
        write_file(Path(path).expanduser(), self.to_json(), is_profile_json)

    def write_html(self, path: str | os.PathLike) -> None:
        write_file(Path(path).expanduser(), self.to_html(), is_profile_html)


def _percent(share: float | None, sign: str = "") -> str:
    return NO_FIGURE if share is None else f"{share:{sign}.0%}"


def _compared(run: Run, rival: Run) -> str:
    assert run.peak_bytes and rival.peak_bytes
    sentence = f"Against {rival.method}, {run.method} takes {run.peak_bytes / rival.peak_bytes:.0%} of the memory"
    if not (run.round_seconds and rival.round_seconds):
        return f"{sentence}."
    ratio = Estimate.of_ratio(run.round_seconds, rival.round_seconds)
    if not ratio.differs_from(1):
        return f"{sentence}; their times are too close to tell apart ({with_spread(ratio.median, ratio.spread)})."
    return f"{sentence} and {with_spread(ratio.median, ratio.spread)} times the time."
