"""`gradckpt verify`: checks a generated file that may have been edited, or made from other code."""

from collections.abc import Sequence

import torch

from gradckpt.errors import GradckptError, pointing_at
from gradckpt.record import Record, fingerprint
from gradckpt.runtime import CheckpointedModule
from gradckpt.runtime.variants import ORIGINAL, OWN_TEXT
from gradckpt.trace import trace_step
from gradckpt.units import format_bytes
from gradckpt.verify.compare import verify_program


def verify_file(
    checkpointed: type[CheckpointedModule],
    model: torch.nn.Module,
    args: Sequence,
    kwargs: dict | None = None,
    *,
    respecialise: bool = False,
) -> str:
    """Verifies the file's own text or, with `respecialise`, whatever it would run for these inputs."""
    with pointing_at(model):
        module = checkpointed(model)
        record = Record.read(checkpointed.record)
        trace = trace_step(model, args, kwargs)
        program = module._gradckpt_variants.specialiser.program_for(trace) if respecialise else OWN_TEXT
        if program is ORIGINAL:
            return "nothing needs a gradient, so the original's forward runs"
        if program is OWN_TEXT and record.graph != fingerprint(trace):
            raise GradckptError(
                f"this file was not made for this {type(model).__name__} and these inputs",
                detail=f"It was made for {record.setting}, and the model's ops, shapes or mode have changed since.",
                hint="compile the model again",
            )
        fused = record.options.fused_on(trace.device)
        verdict = verify_program(
            trace, module if program is OWN_TEXT else program, fused, record.peak, record.eager_peak
        )
    return f"{verdict}; measured peak {format_bytes(verdict.peak)}"
