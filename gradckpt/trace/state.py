"""Finds the Python state that a forward pass can reach, so that none of it is frozen into the graph.

Starting from the model, the watcher follows an attribute, a global or a closure variable as soon as code that names
it starts to run. It puts a fake in the place of each tensor that it finds, and puts everything back afterwards.
"""

import contextvars
import functools
import gc
import random
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from gradckpt import torch_private
from gradckpt.errors import Origin, is_user_file
from gradckpt.nested import SCALARS, Flattened, slots_of
from gradckpt.trace.bytecode import names_in
from gradckpt.trace.holders import (
    MISSING,
    Answer,
    Attributes,
    Cell,
    Environment,
    Holder,
    ask,
    contents,
    has_attributes_to_watch,
    is_plain,
    is_users_class,
    read,
    state_of,
    tensors_at,
    with_tensors,
    write,
)
from gradckpt.trace.recorder import Source

_DYNAMIC_LOOKUPS = {"getattr", "hasattr", "vars", "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter"}
_LRU_CACHE = type(functools.cache(int))


class Watcher:
    def __init__(self, model: torch.nn.Module, stand_in: Callable[[torch.Tensor, Source], torch.Tensor]) -> None:
        self.stand_in = stand_in
        self.read_names = {torch_private.CHILD_TABLE, *torch_private.TENSOR_TABLES}
        self.read_at: dict[str, Origin] = {}
        self.written_at: dict[str, Origin] = {}
        self.holders: dict[int, Holder] = {}
        self.others: list[tuple[Any, Any, str]] = []  # arrays, sets and generators, each with a copy of its state
        self.iterators: list[str] = []
        self.read_in_backward: set[str] = set()
        self.environment = Holder(Environment(), "", {}, "namespace")
        self.holders[id(self.environment)] = self.environment
        self.answers: dict[tuple, Answer] = {}  # about files, and the environment as a whole
        self._caches: list[tuple[Any, Any, str]] = []
        self._dynamic_names: set[str] = set()
        self._waiting: defaultdict[str, list[Holder]] = defaultdict(list)
        self._codes: set[types.CodeType] = set()
        self._followed: dict[int, tuple[Any, list[Holder]]] = {}
        self._unopened: deque[tuple[Holder, Any]] = deque()
        self.roots = [self.environment, *self._follow(model, "")]
        self._open_all()

    def follow(self, value: Any, path: str) -> None:
        self.roots += self._follow(value, path)
        self._open_all()

    def enter(self, frame: types.FrameType, in_backward: bool) -> None:
        """Called before each Python function of the step runs."""
        code = frame.f_code
        names, is_users = names_in(code), is_user_file(code.co_filename)
        is_dynamic = is_users and bool(names.read.keys() & _DYNAMIC_LOOKUPS)
        if is_users and in_backward:
            self.read_in_backward.update(names.read)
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
            for name in names.imports if is_users else ():
                for module in (name, f"{frame.f_globals.get('__package__')}.{name}".rstrip(".")):
                    self.roots += self._follow(sys.modules.get(module), module)
            if is_dynamic:
                self._note_dynamic(names.read.keys() - self._dynamic_names)
        for local in list(frame.f_locals.values()) if is_dynamic else ():
            self._open_every_attribute(local)
        self._open_all()

    def note_variable(self, key: str, is_read: bool, origin: Origin, in_backward: bool) -> None:
        """Called before the step reads or writes an environment variable."""
        name, content = f"${key}", self.environment.content
        self.environment.cells.setdefault(key, Cell(content, key, name, name, content[key], content[key]))
        (self.read_at if is_read else self.written_at).setdefault(name, origin)
        if is_read:
            self.read_names.add(name)
        if is_read and in_backward:
            self.read_in_backward.add(name)

    def note_question(self, question: Callable[[Any], Any], subject: Any, in_backward: bool) -> Any:
        """Called before the step does something that depends on `question(subject)`, which is returned."""
        key = question, repr(subject), in_backward
        if key not in self.answers:
            self.answers[key] = Answer(question, subject, ask(question, subject), in_backward)
        return self.answers[key].before

    def _note_dynamic(self, names: set[str]) -> None:
        """Code that calls getattr may read anything of the objects that it names."""
        self._dynamic_names |= names
        for holder in list(self.holders.values()):
            for cell in holder.cells.values():
                if cell.name in names and not isinstance(cell.before, torch.nn.Module):
                    self._open_every_attribute(cell.before)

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
            holder = self.holders[id(owner)] = Holder(content, path, contents(content), kind)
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
        if is_table and isinstance(value, dict):
            cell.inside = [self._holder(value, path, torch_private.TENSOR_TABLES.get(key, "items"))]
            return
        if not isinstance(value, torch.Tensor):
            cell.inside = list(self._follow(value, path))
            if name in self._dynamic_names and not isinstance(value, torch.nn.Module):
                self._open_every_attribute(value)
        self._fake_tensors(cell, holder.kind if holder.kind in torch_private.TENSOR_TABLES.values() else "attribute")

    def _fake_tensors(self, cell: Cell, kind: str) -> None:
        fakes = {}
        for place, tensor in tensors_at(cell.before).items():
            path = ".".join([cell.path, *map(str, place)])
            can_be_faked = kind != "attribute" or (is_plain(tensor) and not tensor.is_meta)
            # A hook may have put something else there already, by a name that no code had mentioned.
            if can_be_faked and read(cell.holder, cell.key) is cell.before:
                cell.faked[place], fakes[place] = tensor, self.stand_in(tensor, Source(kind, path))
            if isinstance(tensor, torch.nn.Parameter):
                cell.inside.append(self._holder(vars(tensor), path, "object"))
        if fakes:
            cell.during = with_tensors(cell.before, fakes)
            write(cell.holder, cell.key, cell.during)

    def _follow(self, value: Any, path: str) -> list[Holder]:
        if type(value) in weakref.ProxyTypes:
            value = getattr(value.__repr__, "__self__", None)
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
                if getattr(value, "__dict__", value) is not value and is_users_class(type(value)):
                    yield from self._holders_of_object(value, path)
            case weakref.ref():
                yield from self._follow(value(), path)
            case _ if isinstance(value, _LRU_CACHE):
                self._caches.append((value, value.cache_info(), path))
                yield from self._follow((value.__wrapped__, *_cached_results(value)), path)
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
                for cls in filter(is_users_class, value.__mro__):
                    yield self._holder(Attributes(cls), cls.__name__, "namespace")
            case set() | numpy.ndarray() | random.Random() | numpy.random.RandomState() | numpy.random.Generator():
                self.others.append((value, state_of(value), path))
            case contextvars.ContextVar():
                self.others.append((value, state_of(value), path))
            case Iterator():
                self.iterators.append(path)
            case _ if has_attributes_to_watch(value):
                yield from self._holders_of_object(value, path)

    def _holders_of_object(self, value: Any, path: str) -> Iterator[Holder]:
        if isinstance(getattr(value, "__dict__", None), dict):
            yield self._holder(vars(value), path, "module" if isinstance(value, torch.nn.Module) else "object")
        if slots_of(value):
            yield self._holder(Attributes(value), path, "object")
        yield from self._follow(type(value), path)

    def settle_caches(self) -> None:
        """Empties each functools cache that the trace left a fake tensor in, and follows what others have gained."""
        for cache, before, path in self._caches:
            if cache.cache_info().misses != before.misses:
                results = _cached_results(cache)
                if any(isinstance(tensor, torch_private.FakeTensor) for tensor in Flattened(results).tensors):
                    cache.cache_clear()
                else:
                    self.follow(results, path)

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


def _cached_results(cache: Any) -> tuple:
    """A functools cache has no way to list its entries, but the garbage collector sees them."""
    parts = (part for part in gc.get_referents(cache) if part is not vars(cache) and not callable(part))
    return tuple(item for part in parts for item in (part.values() if isinstance(part, dict) else [part]))
