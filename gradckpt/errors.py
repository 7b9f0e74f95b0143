"""The one exception that gradckpt refuses with, and the place in the user's code that it points to."""

import inspect
import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any


@dataclass(frozen=True)
class Origin:
    """A line of the user's code, and the path of the module that was running it."""

    file: str = ""
    line: int = 0
    module: str = ""

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else ""

    def __str__(self) -> str:
        heading = ", ".join(filter(None, [self.place, self.module and f"in {self.module}"]))
        code = linecache.getline(self.file, self.line).strip()
        return f"{heading}\n    {code}" if code else heading


class GradckptError(RuntimeError):
    """A refusal: what went wrong, where in the user's code, and what to do next."""

    def __init__(self, cause: str, *, origin: Origin | None = None, detail: str = "", hint: str = "") -> None:
        super().__init__(cause)
        self.cause, self.origin, self.detail, self.hint = cause, origin, detail, hint

    def __str__(self) -> str:
        lines = [self.cause, *(f"  {line}" for line in [str(self.origin or ""), *self.detail.splitlines()] if line)]
        return "\n".join(lines) + (f"\n\nhint: {self.hint}" if self.hint else "")


@cache
def _own_folders() -> list[str]:
    specs = filter(None, map(find_spec, ["torch", "gradckpt", "gradckpt_cli"]))
    return [os.path.dirname(spec.origin or "") + os.sep for spec in specs]


@cache
def is_user_file(file: str) -> bool:
    """Whether `file` is the model's own code or a model library's, as opposed to Python's, torch's or ours."""
    if file.startswith(("<frozen", *_own_folders())):
        return False
    return "site-packages" in file or not file.startswith(sysconfig.get_path("stdlib") + os.sep)


@contextmanager
def pointing_at(model: Any) -> Iterator[None]:
    """Gives a refusal that has no line of its own the model's `forward`, or failing that the caller's line."""
    try:
        yield
    except GradckptError as error:
        if not (error.origin and error.origin.file):
            code = getattr(inspect.unwrap(getattr(model, "forward", print)), "__code__", None)
            places = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_stack()]
            places += [(code.co_filename, code.co_firstlineno)] if code else []
            file, line = next((place for place in reversed(places) if is_user_file(place[0])), ("", 0))
            error.origin = Origin(file, line, error.origin.module if error.origin else "")
        raise


def origin_of(error: BaseException) -> Origin | None:
    """The innermost line of the user's code that `error` passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    return Origin(frames[-1].filename, frames[-1].lineno or 0) if frames else None
