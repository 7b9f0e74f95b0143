"""What the model's code reads from outside the process's objects: environment variables and files.

Each read is guarded by making it again before each step.
"""

import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

from gradckpt.errors import GradckptError, is_user_file
from gradckpt.trace.bytecode import names_in
from gradckpt.trace.holders import ask
from gradckpt.trace.recorder import Recorder
from gradckpt.trace.state import Watcher

# What is read under these decides no result, or is read once in eager too. The first kind may call any library.
_NEVER_THE_MODEL = ("importlib._bootstrap", "_frozen_importlib", "logging.", f"{Recorder.__module__}.")
_BYSTANDERS = ("importlib.metadata.", "warnings.", "_py_warnings.", "linecache.", "inspect.")
_ENVIRON: Any = type(os.environ)
_ONE_VARIABLE = {_ENVIRON.__getitem__.__code__, _ENVIRON.__setitem__.__code__, _ENVIRON.__delitem__.__code__}
_ALL_VARIABLES = {_ENVIRON.__iter__.__code__, _ENVIRON.__len__.__code__}
_OPENERS = {"open", "FileIO", "fromfile", "listdir", "scandir"}
_READERS = {"read", "read1", "readall", "readinto", "readline", "readlines", "peek", "seek"}
_UNWATCHABLE = (os.stat, os.lstat, os.access, os.read)  # no hook is given their arguments
_STATISTICS = "/proc/"  # never the same twice, so a line that logs memory use would cost a trace in every step
_MOST_BYTES_COMPARED = 2**20
_READ_IT_OUTSIDE = "read it in the training loop, and pass the value as an argument or set it on the model"

_listener: ContextVar["Outside | None"] = ContextVar("listener", default=None)


def _status(path: Any) -> tuple:
    found = os.stat(path)
    return found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _content(path: Any) -> tuple:
    """Timestamps are too coarse to show every change, so they stand in only for the rest of a large file."""
    with open(path, "rb") as file:
        start = file.read(_MOST_BYTES_COMPARED)
    return start, len(start) == _MOST_BYTES_COMPARED and _status(path)


def _is_special(path: str) -> bool:
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _names(path: Any) -> list:
    return sorted(os.listdir(path))


_ABOUT_A_PATH: list[Any] = [
    *(getattr(os.path, name) for name in ("exists", "lexists", "isfile", "isdir", "islink", "getsize", "getmtime")),
    *(Path.exists, Path.is_file, Path.is_dir, Path.resolve),
]
_QUESTIONS = {each.__code__: each for each in _ABOUT_A_PATH if hasattr(each, "__code__")}
_QUESTIONS[Path.stat.__code__] = _status
_NAMES = {code.co_name for code in (*_ONE_VARIABLE, *_ALL_VARIABLES, *_QUESTIONS)}


@functools.cache
def _install_audit_hook() -> None:
    """Only an audit hook is told which file is opened. It can never be removed, so it waits until a model needs it."""

    def on_event(event: str, args: tuple) -> None:
        if event in ("open", "os.listdir", "os.scandir") and (outside := _listener.get()):
            outside.on_audit(sys._getframe(1), event, args)

    sys.addaudithook(on_event)


class Outside:
    def __init__(self, recorder: Recorder, watcher: Watcher) -> None:
        self.recorder, self.watcher = recorder, watcher
        self.refusal: GradckptError | None = None
        self._opened: set[Any] = set()
        self._written: set[Any] = set()
        self._appended: dict[str, Any] = {}  # the content, when it was opened, of each file in mode "a+"
        self._read: dict[Any, tuple[Any, GradckptError]] = {}  # each file's content, and what to say if it is changed

    @contextmanager
    def listening(self) -> Iterator[None]:
        token = _listener.set(self)
        try:
            yield
        finally:
            _listener.reset(token)
        for path, (content, refusal) in self._read.items():
            if os.path.realpath(path) in self._written and ask(_content, path) != content:
                self.refusal = refusal

    def on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if is_user_file(code.co_filename):
            if not _OPENERS.isdisjoint(names_in(code).read):
                _install_audit_hook()
        elif code.co_name not in _NAMES:  # hashing every function's code would be slow
            return
        elif code in _ONE_VARIABLE and self._is_for_the_model(frame):
            is_read = code is _ENVIRON.__getitem__.__code__
            with suppress(TypeError):  # which the call itself is about to raise
                name = os.fsdecode(frame.f_locals["key"])
                self.watcher.note_variable(name, is_read, self.recorder.origin(), self.recorder.in_backward)
        elif code in _ALL_VARIABLES and self._is_for_the_model(frame):
            self._guard(list, os.environ)
        elif code in _QUESTIONS and self._is_for_the_model(frame.f_back):
            self._guard(_QUESTIONS[code], frame.f_locals[code.co_varnames[0]])

    def on_builtin(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name in _OPENERS and self._is_for_the_model(frame):
            _install_audit_hook()
        elif name in _READERS and isinstance(owner, io.IOBase) and self._is_for_the_model(frame):
            self._on_read(owner)
        elif function in _UNWATCHABLE and is_user_file(frame.f_code.co_filename) and self._is_for_the_model(frame):
            self._refuse(f"the model calls os.{name}, whose file cannot be watched", "use pathlib, or ")

    def on_audit(self, frame: FrameType, event: str, args: tuple) -> None:
        path = "." if args[0] is None else args[0]
        if isinstance(path, int) or not self._is_for_the_model(frame):
            return
        path = os.fsdecode(path)
        if event != "open":
            self._guard(_names, path)
            return
        flags, real_path = args[2], os.path.realpath(path)
        self._opened.add(real_path)
        # What the step has itself put in a file is no input.
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL) and real_path not in self._written:
            if flags & os.O_APPEND and not _is_special(path):  # it starts at the end, so must seek before it reads
                self._appended[path] = ask(_content, path)
            else:
                self._note_read(path)
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._written.add(real_path)

    def _note_read(self, path: str) -> None:
        if _is_special(path):
            self._refuse(f"the model reads from {path}, a pipe or a device")
        elif path not in self._read and not path.startswith(_STATISTICS):
            changed = self._refusal(f"the model reads {path} and changes it, which a graph cannot hold")
            self._read[path] = self._appended.get(path, self._guard(_content, path)), changed

    def _on_read(self, file: io.IOBase) -> None:
        try:
            found = os.fstat(file.fileno())
        except (OSError, ValueError):
            return  # in memory, or closed
        is_temporary = stat.S_ISREG(found.st_mode) and not found.st_nlink and file.writable()

        def is_this_file(path: str) -> bool:
            return os.path.exists(path) and os.path.samestat(found, os.stat(path))

        for path in filter(is_this_file, self._appended):
            self._note_read(path)
        if file.readable() and not is_temporary and not any(map(is_this_file, self._opened)):
            self._refuse(f"the model reads from a file that is already open ({getattr(file, 'name', '')})")

    def _guard(self, question: Callable, subject: Any) -> Any:
        return self.watcher.note_question(question, subject, self.recorder.in_backward)

    def _refusal(self, cause: str, alternative: str = "") -> GradckptError:
        return GradckptError(cause, origin=self.recorder.origin(), hint=alternative + _READ_IT_OUTSIDE)

    def _refuse(self, cause: str, alternative: str = "") -> None:
        self.refusal = self.refusal or self._refusal(cause, alternative)

    def _is_for_the_model(self, frame: FrameType | None) -> bool:
        """Whether the user's code got here by itself, or through nothing but the standard library and torch.load."""
        is_users = False
        while frame and frame is not self.recorder.outermost:
            module = f"{frame.f_globals.get('__name__')}."
            is_users = is_users or is_user_file(frame.f_code.co_filename)
            is_internal = module.startswith(("torch.", "gradckpt.", *_BYSTANDERS)) and module != "torch.serialization."
            if module.startswith(_NEVER_THE_MODEL) or frame.f_code in _QUESTIONS or (is_internal and not is_users):
                return False
            frame = frame.f_back
        return is_users
