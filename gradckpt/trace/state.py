"""Finds the Python state that a forward pass can reach, so that none of it is frozen into the graph.

Starting from the model, the watcher follows an attribute, a global or a closure variable as soon as code that names
it starts to run. It puts a fake in the place of each tensor that it finds, and puts everything back afterwards.
"""

import argparse
import functools
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from gradckpt import torch_private
from gradckpt.errors import Origin, is_user_file
from gradckpt.nested import SCALARS
from gradckpt.trace.bytecode import names_in
from gradckpt.trace.recorder import Source

MISSING: Any = object()
_DYNAMIC_LOOKUPS = {"getattr", "hasattr", "vars", "__dict__", "__getattribute__"}
_GENERATOR_STATES: dict[type, Callable[[Any], Any]] = {
    random.Random: random.Random.getstate,
    numpy.random.RandomState: numpy.random.RandomState.get_state,
    numpy.random.Generator: lambda generator: generator.bit_generator.state,
}


class Attributes:
    """The attributes of a class or of a closure's cell, as a mapping."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, key: str) -> Any:
        return vars(self.owner)[key] if isinstance(self.owner, type) else getattr(self.owner, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self.owner, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self.owner, key)


def read(holder: Any, key: Any) -> Any:
    try:
        return dict.get(holder, key, MISSING) if isinstance(holder, dict) else holder[key]
    except (LookupError, ValueError):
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
    during: Any  # `before`, or its fake
    inside: list["Holder"] = field(default_factory=list)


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


def contents(container: Any) -> dict:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


class Watcher:
    def __init__(self, model: torch.nn.Module, stand_in: Callable[[torch.Tensor, Source], torch.Tensor]) -> None:
        self.stand_in = stand_in
        self.read_names = {torch_private.CHILD_TABLE, *torch_private.TENSOR_TABLES}
        self.read_at: dict[str, Origin] = {}
        self.written_at: dict[str, Origin] = {}
        self.holders: dict[int, Holder] = {}
        self.others: list[tuple[Any, Any, str]] = []  # arrays, sets and generators, each with a copy of its state
        self.iterators: list[str] = []
        self._waiting: defaultdict[str, list[Holder]] = defaultdict(list)
        self._codes: set[types.CodeType] = set()
        self._followed: dict[int, tuple[Any, list[Holder]]] = {}
        self._unopened: deque[tuple[Holder, Any]] = deque()
        self.roots = self._follow(model, "")
        self._open_all()

    def follow(self, value: Any, path: str) -> None:
        self.roots += self._follow(value, path)
        self._open_all()

    def enter(self, frame: types.FrameType) -> None:
        """Called before each Python function of the step runs."""
        code = frame.f_code
        names, is_users = names_in(code), is_user_file(code.co_filename)
        if code not in self._codes:
            self._codes.add(code)
            self.read_names.update(names.read)
            self.read_at |= {name: Origin(code.co_filename, line) for name, line in names.read.items() if is_users}
            for name, line in names.written.items():
                if is_users or name not in self.written_at:
                    self.written_at[name] = Origin(code.co_filename, line)
            for name in sorted(names.read | names.written):
                self._unopened += [(holder, name) for holder in self._waiting.pop(name, ())]
            if is_users and names.globals:
                namespace = self._holder(frame.f_globals, "", "namespace", wait=False)
                self.roots.append(namespace)
                self._unopened += [(namespace, name) for name in sorted(names.globals) if name in namespace.before]
        if is_users and names.read.keys() & _DYNAMIC_LOOKUPS:
            for local in list(frame.f_locals.values()):
                self._open_every_attribute(local)
        self._open_all()

    def _open_every_attribute(self, owner: Any) -> None:
        for holder in self._followed.get(id(owner), (None, []))[1][:1]:
            if holder.kind in ("module", "object"):
                keys = [key for key in holder.before if key not in torch_private.MODULE_TABLES]
                self.read_names.update(keys)
                self._unopened += [(holder, key) for key in keys]

    def _holder(self, content: Any, path: str, kind: str, wait: bool = True) -> Holder:
        owner = content.owner if isinstance(content, Attributes) else content
        holder = self.holders.get(id(owner))
        if holder is None:
            if isinstance(owner, types.CellType):
                before = {"cell_contents": read(content, "cell_contents")}
            else:
                before = dict(vars(owner)) if isinstance(owner, type) else contents(content)
            holder = self.holders[id(owner)] = Holder(content, path, before, kind)
        for key in holder.before if wait else ():
            if not holder.by_name or key in self.read_names or key in self.written_at:
                self._unopened.append((holder, key))
            else:
                self._waiting[key].append(holder)
        return holder

    def _open_all(self) -> None:
        while self._unopened:
            holder, key = self._unopened.popleft()
            if key not in holder.cells and key not in torch_private.SELF_REFRESHING_ATTRIBUTES:
                self._open(holder, key)

    def _open(self, holder: Holder, key: Any) -> None:
        value = holder.before[key]
        is_table = holder.kind == "module" and key in torch_private.MODULE_TABLES
        is_closure = holder.kind == "closure"
        path = holder.path if is_table or is_closure else f"{holder.path}.{key}".lstrip(".")
        name = holder.path if is_closure else key if holder.by_name else None
        cell = holder.cells[key] = Cell(holder.content, key, path, name, value, value)
        if isinstance(value, torch.Tensor):
            kind = holder.kind if holder.kind in torch_private.TENSOR_TABLES.values() else "attribute"
            if kind != "attribute" or is_plain(value):
                cell.during = self.stand_in(value, Source(kind, path))
                write(cell.holder, key, cell.during)
        elif is_table and isinstance(value, dict):
            cell.inside = [self._holder(value, path, torch_private.TENSOR_TABLES.get(key, "items"))]
        else:
            cell.inside = self._follow(value, path)

    def _follow(self, value: Any, path: str) -> list[Holder]:
        if isinstance(value, SCALARS):
            return []
        if id(value) not in self._followed:
            found: list[Holder] = []
            self._followed[id(value)] = value, found
            found += self._holders_in(value, path)
        return self._followed[id(value)][1]

    def _holders_in(self, value: Any, path: str) -> Iterator[Holder]:
        match value:
            case dict() | list() | deque():
                yield self._holder(value, path, "items")
            case tuple():
                for index, item in enumerate(value):
                    yield from self._follow(item, f"{path}.{index}")
            case functools.partial():
                yield from self._follow((value.func, value.args, value.keywords), path)
            case types.MethodType():
                yield from self._follow((value.__func__, value.__self__), path)
            case staticmethod() | classmethod() | property():
                yield from self._follow(value.fget if isinstance(value, property) else value.__func__, path)
            case types.FunctionType():
                yield from self._holders_of_function(value, path)
            case types.BuiltinMethodType():
                yield from self._follow(value.__self__, path)
            case types.ModuleType():
                if is_user_file(getattr(value, "__dict__", {}).get("__file__") or "<frozen>"):
                    yield self._holder(vars(value), value.__name__, "namespace")
            case type():
                for cls in filter(_is_users, value.__mro__):
                    yield self._holder(Attributes(cls), cls.__name__, "namespace")
            case set() | numpy.ndarray() | random.Random() | numpy.random.RandomState() | numpy.random.Generator():
                self.others.append((value, state_of(value), path))
            case Iterator():
                self.iterators.append(path)
            case _ if _has_attributes_to_watch(value):
                yield self._holder(vars(value), path, "module" if isinstance(value, torch.nn.Module) else "object")
                yield from self._follow(type(value), path)

    def _holders_of_function(self, function: types.FunctionType, path: str) -> Iterator[Holder]:
        if not is_user_file(function.__code__.co_filename):
            yield from self._follow(getattr(function, "__wrapped__", None), path)
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            yield self._holder(Attributes(cell), name, "closure")
        yield from self._follow((function.__defaults__, function.__kwdefaults__), path)

    def changed_cells(self) -> list[Cell]:
        """The places that hold something else by now, new ones included."""
        changed = []
        for holder in self.holders.values():
            changed += [cell for cell in holder.cells.values() if read(cell.holder, cell.key) is not cell.during]
            if not isinstance(holder.content, dict):
                continue
            for key, now in list(holder.content.items()):
                before = holder.before.get(key, MISSING)
                # Other threads may be writing to the attributes that the model's code never names.
                ours = holder.kind not in ("object", "namespace") or key in self.written_at
                if ours and key not in holder.cells and now is not before:
                    path = f"{holder.path}.{key}".lstrip(".")
                    changed.append(Cell(holder.content, key, path, key if holder.by_name else None, before, before))
        return changed

    def resized_lists(self) -> list[Holder]:
        lists = (holder for holder in self.holders.values() if isinstance(holder.content, list | deque))
        return [holder for holder in lists if len(holder.content) != len(holder.before)]

    def restore(self) -> None:
        for holder in self.resized_lists():
            holder.content.clear()
            holder.content.extend(holder.before.values())
        swapped = [cell for holder in self.holders.values() for cell in holder.cells.values()]
        for cell in [*self.changed_cells(), *swapped]:
            if read(cell.holder, cell.key) is not cell.before:
                write(cell.holder, cell.key, cell.before)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether ops on `tensor` are ordinary dense ops, as opposed to sparse, sharded, quantised or overridden ones."""
    cls = type(tensor)
    overrides = cls is not torch.Tensor and cls.__torch_function__ is not torch.nn.Parameter.__torch_function__
    dispatches = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (overrides or dispatches or tensor.is_quantized or tensor.is_nested) and tensor.layout == torch.strided


def state_of(value: Any) -> Any:
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, numpy.ndarray):
        return value.tobytes()
    return next(repr(state(value)) for kind, state in _GENERATOR_STATES.items() if isinstance(value, kind))


@functools.lru_cache(maxsize=4096)
def _is_users(cls: type) -> bool:
    if cls.__module__ not in sys.modules or cls.__module__ == "__main__":
        return True
    return is_user_file(getattr(sys.modules[cls.__module__], "__file__", None) or "<frozen>")


def _has_attributes_to_watch(value: Any) -> bool:
    cls: Any = type(value)
    if isinstance(value, torch.Tensor) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    plain = isinstance(value, torch.nn.Module | types.SimpleNamespace | argparse.Namespace)
    return plain or _is_users(cls) or cls.__module__.startswith(("torch.nn.", "torch.distributions.", "collections"))
