"""Sees each Python call of the step, through `sys.setprofile`."""

import cProfile
import inspect
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from gradckpt import torch_private
from gradckpt.errors import GradckptError, Origin, is_user_file
from gradckpt.nested import Flattened
from gradckpt.trace.bytecode import names_in
from gradckpt.trace.effects import dice_refusal
from gradckpt.trace.functions import FunctionCall
from gradckpt.trace.outside import Outside
from gradckpt.trace.recorder import Recorder
from gradckpt.trace.state import Watcher

# The parts of torch whose code reads a model's attributes, and our own wrapper around a compiled submodule.
_WATCHED_PACKAGES = (
    "torch.nn.",
    "torch.distributions.",
    "torch.ao.",
    "torch.optim.",
    "torch.fx.graph_module",
    "gradckpt.runtime.module",
)
_HOOK_REGISTRARS = ("register_hook", "register_prehook")
_STREAM_CALLS = ("wait", "wait_event", "wait_stream", "record_stream")


class Observer:
    def __init__(self, recorder: Recorder, watcher: Watcher, survey: dict | None) -> None:
        self.recorder, self.watcher, self.survey = recorder, watcher, survey
        self.calls: list[FunctionCall] = []
        self.gradient_hook: Origin | None = None
        self.refusal: GradckptError | None = None
        self._outside = Outside(recorder, watcher)
        self._function_frame: FrameType | None = None
        self._functions = {getattr(cls.forward, "__code__", None): cls for cls in _subclasses(torch.autograd.Function)}

    @contextmanager
    def observing(self) -> Iterator[None]:
        previous = sys.getprofile()
        # The collector's callbacks and finalizers would pass for the model's code.
        with torch_private.without_collection(), self._outside.listening():
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                if isinstance(previous, cProfile.Profile):
                    previous.enable()
                else:
                    sys.setprofile(previous if callable(previous) else None)
        if refusal := self.refusal or self._outside.refusal:
            raise refusal

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        if event == "call":
            self._outside.on_call(frame)
            if is_user_file(code.co_filename) or frame.f_globals.get("__name__", "").startswith(_WATCHED_PACKAGES):
                self.watcher.enter(frame, self.recorder.in_backward)
                if "grad" in names_in(code).read and not self.recorder.in_backward:
                    self.recorder.expose_gradients()
            if self.survey is not None and code is torch_private.MODULE_CALL_CODE:
                call = Flattened((frame.f_locals["args"], frame.f_locals["kwargs"]))
                self.survey.setdefault(frame.f_locals["self"], Flattened(call.rebuild(call.tensors)))
            if code is torch.Tensor.register_hook.__code__:
                self.gradient_hook = self.recorder.origin()
            if not (torch.is_grad_enabled() or self._function_frame or self.recorder.in_backward):
                self._enter_function(frame, code)
        elif event == "return" and frame is self._function_frame:
            self._function_frame = None
            self.calls[-1].leave(self.recorder, arg)
        elif event == "c_call" and not self.refusal:
            self._outside.on_builtin(frame, arg)
            self._on_builtin(arg, is_user_file(code.co_filename))

    def _on_builtin(self, function: Any, from_user: bool) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name in _HOOK_REGISTRARS:
            self.gradient_hook = self.recorder.origin()
        elif name == "retain_grad" and isinstance(owner, torch.Tensor):
            self.refusal = GradckptError(
                "the model calls retain_grad on an activation, which autograd never sees once it is compiled",
                origin=self.recorder.origin(),
                hint="compile the layers before and after that tensor separately",
            )
        elif name in _STREAM_CALLS and isinstance(owner, torch.Stream | torch.Event | torch.Tensor):
            self.refusal = GradckptError(
                "the model coordinates streams, and compiled code runs on the caller's stream alone",
                origin=self.recorder.origin(),
                hint="compile the part that runs on each stream separately",
            )
        elif isinstance(owner, random.Random) and name in ("random", "getrandbits"):
            self.refusal = dice_refusal("Python's random module", self.recorder.origin())
        elif from_user and (function is os.urandom or getattr(function, "__module__", None) == "time"):
            self.refusal = dice_refusal(f"{name}()", self.recorder.origin())

    def _enter_function(self, frame: FrameType, code: CodeType) -> None:
        """Notes the start of a custom autograd.Function's forward, if that is what `frame` is."""
        names, rest, _, values = inspect.getargvalues(frame)
        args = [values.get(name) for name in names[: code.co_argcount]]
        extra = values.get(rest) if rest else None
        args += extra if isinstance(extra, tuple) else ()
        if args and isinstance(args[0], torch.autograd.function.BackwardCFunction):
            function = torch_private.function_of(args.pop(0))
        else:
            function = self._functions.get(code)
        if function and getattr(function.forward, "__code__", None) is code:
            # Backward returns a gradient for each argument that was really passed.
            for default in reversed(function.forward.__defaults__ or ()):
                if args[-1] is not default:
                    break
                args.pop()
            self._function_frame = frame
            self.calls.append(FunctionCall.enter(self.recorder, function, args))


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
