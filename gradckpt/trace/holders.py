"""Places that hold Python state, behind one interface."""

import argparse
import contextvars
import functools
import operator
import os
import random
import sys
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from gradckpt.errors import is_user_file
from gradckpt.nested import Flattened, slots_of

MISSING: Any = object()
_GENERATOR_STATES: dict[type, Callable[[Any], Any]] = {
    random.Random: random.Random.getstate,
    numpy.random.RandomState: numpy.random.RandomState.get_state,
    numpy.random.Generator: lambda generator: generator.bit_generator.state,
}


class Attributes:
    """The attributes of a class, a closure's cell or an object with slots, as a mapping."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, key: str) -> Any:
        return vars(self.owner)[key] if isinstance(self.owner, type) else getattr(self.owner, key)

    def __setitem__(self, key: str, value: Any) -> None:
        (setattr if isinstance(self.owner, type) else object.__setattr__)(self.owner, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self.owner, key)

    def __len__(self) -> int:
        return len(vars(self.owner)) if isinstance(self.owner, type) else 0


class Inside:
    """The value at `holder[key]` and the items of the tuples nested in it, as a mapping from their paths."""

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    def __getitem__(self, path: tuple[int, ...]) -> Any:
        return functools.reduce(operator.getitem, path, self.holder[self.key])

    def __setitem__(self, path: tuple[int, ...], tensor: torch.Tensor) -> None:
        if self[path] is not tensor:
            self.holder[self.key] = with_tensors(self.holder[self.key], {path: tensor})


def _can_be_rebuilt(value: Any) -> bool:
    is_named = isinstance(value, tuple) and hasattr(value, "_make") and not getattr(value, "__dict__", None)
    return is_named or type(value) is tuple


def tensors_at(value: Any, path: tuple[int, ...] = ()) -> dict[tuple[int, ...], torch.Tensor]:
    """`value` if it is a tensor, or those in it if it is a tuple, by path."""
    if isinstance(value, torch.Tensor):
        return {path: value}
    items = enumerate(value) if _can_be_rebuilt(value) else ()
    return {inner: tensor for index, item in items for inner, tensor in tensors_at(item, (*path, index)).items()}


def with_tensors(value: Any, new: dict[tuple[int, ...], Any], path: tuple[int, ...] = ()) -> Any:
    """`value` with other things at the paths in `new`. Only tuples are copied."""
    if path in new or not _can_be_rebuilt(value):
        return new.get(path, value)
    items = [with_tensors(item, new, (*path, index)) for index, item in enumerate(value)]
    return getattr(value, "_make", tuple)(items)


class Environment:
    """`os.environ` as a holder: a variable that is not set is None, and an unchanged one is the same object."""

    def __getitem__(self, name: str) -> str | None:
        value = os.environ.get(name)
        return value and sys.intern(value)

    def __setitem__(self, name: str, value: str | None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def ask(question: Callable[[Any], Any], subject: Any) -> Any:
    """The answer to a question about a file, or the kind of failure."""
    try:
        return question(subject)
    except (OSError, ValueError, TypeError) as error:
        return type(error)


def read(holder: Any, key: Any) -> Any:
    try:
        return dict.get(holder, key, MISSING) if isinstance(holder, dict) else holder[key]
    except (LookupError, ValueError, AttributeError):
        return MISSING


def write(holder: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        del holder[key]
    else:
        holder[key] = value


@dataclass(eq=False)
class Cell:
    """One place that holds a value."""

    holder: Any
    key: Any
    path: str
    name: str | None  # what code calls it; None for an item of a container
    before: Any
    during: Any  # `before`, with fakes for its tensors
    inside: list["Holder"] = field(default_factory=list)
    faked: dict[tuple[int, ...], torch.Tensor] = field(default_factory=dict)  # the real tensors, as from `tensors_at`


@dataclass(eq=False)
class Holder:
    """A container, or the attributes of something."""

    content: Any
    path: str
    before: dict
    kind: str  # items, closure, module, object, namespace, or the kind of tensor in one of a module's tables
    cells: dict[Any, Cell] = field(default_factory=dict)

    @property
    def by_name(self) -> bool:
        return self.kind in ("module", "object", "namespace")


@dataclass
class Answer:
    """What the step learned from outside the process's objects."""

    question: Callable[[Any], Any]
    subject: Any
    before: Any
    in_backward: bool

    def holds(self) -> bool:
        return ask(self.question, self.subject) == self.before


def contents(container: Any) -> dict:
    if not isinstance(container, Attributes):
        return dict(container) if isinstance(container, dict) else dict(enumerate(container))
    if isinstance(container.owner, type):
        return dict(vars(container.owner))
    names = ["cell_contents"] if isinstance(container.owner, types.CellType) else slots_of(container.owner)
    return {name: read(container, name) for name in names}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether ops on `tensor` are ordinary dense ops, as opposed to sparse, sharded, quantised or overridden ones."""
    cls = type(tensor)
    overrides = cls is not torch.Tensor and cls.__torch_function__ is not torch.nn.Parameter.__torch_function__
    dispatches = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (overrides or dispatches or tensor.is_quantized or tensor.is_nested) and tensor.layout == torch.strided


def state_of(value: Any) -> Any:
    if isinstance(value, contextvars.ContextVar):
        return Flattened(value.get(None)).structure
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, numpy.ndarray):
        return value.tobytes()
    return next(repr(state(value)) for kind, state in _GENERATOR_STATES.items() if isinstance(value, kind))


@functools.lru_cache(maxsize=4096)
def is_users_class(cls: type) -> bool:
    if cls.__module__ not in sys.modules or cls.__module__ == "__main__":
        return True
    return is_user_file(getattr(sys.modules[cls.__module__], "__file__", None) or "<frozen>")


def has_attributes_to_watch(value: Any) -> bool:
    cls: Any = type(value)
    plain = isinstance(value, torch.nn.Module | types.SimpleNamespace | argparse.Namespace | threading.local)
    packages = ("torch.nn.", "torch.distributions.", "torch.optim.", "collections")
    return not isinstance(value, torch.Tensor) and (plain or is_users_class(cls) or cls.__module__.startswith(packages))
