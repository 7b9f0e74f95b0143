"""Report a failure in the user's code by their lines, not our stack."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from gradckpt.errors import GradckptError, Origin, is_user_file, origin_of

_CALLERS_SHOWN = 3


@contextmanager
def running_user_code(doing: str, *, hint: str = "") -> Iterator[None]:
    try:
        yield
    except GradckptError:
        raise
    except SyntaxError as error:
        origin = Origin(str(error.filename), error.lineno or 0) if error.filename else None
        raise GradckptError(f"{doing} raised {type(error).__name__}: {error.msg}", origin=origin, hint=hint) from error
    except (Exception, SystemExit) as error:
        origin, *callers = _own_lines(error) or [origin_of(error) or Origin()]
        if isinstance(error, ModuleNotFoundError) and not hint:
            hint = f"install {error.name} where gradckpt is installed, or put its folder on PYTHONPATH"
        raise GradckptError(
            f"{doing} raised {type(error).__name__}: {error}",
            origin=origin,
            detail="\n".join(f"called from {caller.place}" for caller in callers[:_CALLERS_SHOWN]),
            hint=hint,
        ) from error


def _own_lines(error: BaseException) -> list[Origin]:
    """The lines that `error` passed through outside installed libraries, innermost first."""
    return [
        Origin(frame.filename, frame.lineno or 0)
        for frame in reversed(traceback.extract_tb(error.__traceback__))
        if is_user_file(frame.filename) and "-packages" not in frame.filename and os.path.isfile(frame.filename)
    ]
