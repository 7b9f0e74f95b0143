"""Sorts what the watcher saw: what was read becomes a guard, what was written becomes a store, the rest is refused."""

import random
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch.fx import Graph

from gradckpt import torch_private
from gradckpt.errors import GradckptError, Origin
from gradckpt.nested import Flattened
from gradckpt.runtime.binding import Guard, Places, describe_tensors, equivalent
from gradckpt.trace.holders import (
    MISSING,
    Attributes,
    Cell,
    Environment,
    Holder,
    Inside,
    read,
    state_of,
    with_tensors,
    write,
)
from gradckpt.trace.recorder import draw
from gradckpt.trace.state import Watcher

_KEEP_IN_A_BUFFER = "keep that value in a buffer and use tensor ops on it, or update it in the training loop"


@dataclass
class Store:
    """An assignment that forward makes, to be made again after each compiled forward."""

    path: str
    value: Any
    apply: Callable[[list[Any], Any], None]  # given the call's known tensors and the value
    read: Callable[[], Any] = lambda: None  # what has been stored, after a real forward


class Dice:
    """The global random generators, which tracing must leave as they were.

    Each random op takes one number from torch's generator while it is traced. An op that gets a number out of turn
    was reseeded, and one that gets an earlier op's number is `torch.utils.checkpoint` repeating that op.
    """

    def __init__(self, device: torch.device) -> None:
        self.python, self.numpy, self.torch = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        self.cuda = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        if self.cuda:
            self.cuda_before = self.cuda.get_state()
            # No traced op moves this generator. From here, going back to the seed that it has shows too.
            self.cuda.set_offset(self.cuda.get_offset() + 4)
            self.cuda_during = self.cuda.get_state()

    def restore(self) -> None:
        if self.cuda:
            self.cuda.set_state(self.cuda_before)
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)

    def refuse_if_thrown(self, graph: Graph) -> None:
        if random.getstate() != self.python:
            raise dice_refusal("Python's random module")
        if not all(map(numpy.array_equal, numpy.random.get_state(), self.numpy)):
            raise dice_refusal("numpy.random")
        reseeds = partial(GradckptError, "the model reseeds torch's generator", hint="seed it in the training loop")
        if self.cuda and not torch.equal(self.cuda.get_state(), self.cuda_during):
            raise reseeds()
        after = torch.get_rng_state()
        self.restore()
        forward_draws = set()
        for node in graph.nodes:
            if "draw" in node.meta and not (node.meta["backward"] and node.meta["draw"] in forward_draws):
                forward_draws.add(node.meta["draw"])
                if node.meta["draw"] != draw():
                    raise reseeds(origin=node.meta["origin"])
        if not torch.equal(after, torch.get_rng_state()):
            raise reseeds()


def dice_refusal(source: str, origin: Origin | None = None) -> GradckptError:
    return GradckptError(
        f"the model draws from {source}, and a graph would repeat one draw for ever",
        origin=origin,
        hint="draw with torch and apply the result as a mask, or draw outside and pass a tensor",
    )


def _assign(holder: Any, key: Any, known: list, value: Any) -> None:
    write(holder, key, value)


def _delete(holder: Any, key: Any, known: list, value: Any) -> None:
    del holder[key]


def _extend(holder: Any, known: list, values: Any) -> None:
    holder.extend(values)


def _items_from(holder: Any, start: int) -> list:
    return list(holder)[start:]


def _counter_refusal(watcher: Watcher, path: str) -> GradckptError:
    places = watcher.read_at | watcher.written_at
    origin = next((places[name] for name in reversed(path.split(".")) if name in places), None)
    cause = f"the model changes the Python value `{path}` on each call, which a graph cannot hold"
    return GradckptError(cause, origin=origin, hint=_KEEP_IN_A_BUFFER)


def find_stores(watcher: Watcher) -> list[Store]:
    for value, state, path in watcher.others:
        if state_of(value) != state:
            raise _counter_refusal(watcher, path)
    if watcher.iterators and "next" in watcher.read_names:
        raise _counter_refusal(watcher, watcher.iterators[0])
    stores = []
    for cell in watcher.changed_cells():
        if cell.key in torch_private.SELF_REFRESHING_ATTRIBUTES:
            continue
        place = cell.holder, cell.key
        now = read(*place)
        stored = Flattened(now)
        was_read = cell.name is None or cell.name in watcher.read_names
        if not stored.tensors and was_read and cell.before is not None and cell.before is not MISSING:
            if stored.structure == Flattened(cell.during).structure:
                continue
            # A flag has only two values, so it cannot call for a new trace for ever.
            if not Flattened(cell.during).tensors and not isinstance(now, bool):
                raise _counter_refusal(watcher, cell.path)
        if isinstance(now, torch.nn.Module) or (isinstance(now, torch.nn.Parameter) and not _is_known(watcher, now)):
            raise GradckptError(
                f"the model creates `{cell.path}` during forward",
                origin=watcher.written_at.get(cell.key),
                hint="run the model once on a small input before compiling it",
            )
        if now is MISSING:
            stores.append(Store(cell.path, None, partial(_delete, *place)))
        else:
            stores.append(Store(cell.path, now, partial(_assign, *place), partial(read, *place)))
    for holder in watcher.resized_lists():
        if any(read(cell.holder, cell.key) is not cell.during for cell in holder.cells.values()):
            raise _counter_refusal(watcher, holder.path)
        added = partial(_items_from, holder.content, len(holder.before))
        stores.append(Store(holder.path, added(), partial(_extend, holder.content), added))
    return stores


def _is_known(watcher: Watcher, tensor: torch.Tensor) -> bool:
    return any(cell.during is tensor for holder in watcher.holders.values() for cell in holder.cells.values())


def _was_read(watcher: Watcher, skip: set[Cell]) -> Iterator[Holder | Cell]:
    """The holders and cells that the step's code could have read, not looking inside the cells in `skip`."""
    seen: set[Holder] = set()
    holders = list(watcher.roots)
    for holder in holders:
        if holder not in seen:
            seen.add(holder)
            yield holder
            for cell in holder.cells.values():
                if cell.name is None or cell.name in watcher.read_names:
                    yield cell
                    holders += [] if cell in skip else cell.inside


def _outline(value: Any) -> tuple:
    """All that code can learn from `value` without an op on its tensors."""
    flattened = Flattened(value)
    return flattened.structure, describe_tensors(flattened.tensors)


def _has_outline(holder: Any, key: Any, outline: tuple) -> bool:
    return _outline(holder[key]) == outline


def _has_other_items(holder: Any, key: Any, blanks: dict, expected: Any) -> bool:
    return equivalent(with_tensors(holder[key], blanks), expected)


def _has_state(value: Any, state: Any) -> bool:
    return state_of(value) == state


def build_guard(watcher: Watcher, overwritten: list[Cell], used: set[int]) -> tuple[Guard, Places]:
    """The guard, and the places of the tensors to gather for each call.

    `used` has the ids of the tensors that an op reads or a result holds. The watcher must have been restored.
    """
    guard, slots = Guard(), Places()
    # What forward replaces without using the tensors in it is a new object on each call, and may be.
    replaced = {cell for cell in overwritten if used.isdisjoint(map(id, Flattened(cell.before).tensors))}
    cells = [cell for holder in watcher.holders.values() for cell in holder.cells.values()]
    # Writing the value that is already there looks like no write, and a full deque's old items move unread.
    rewritten = {cell for cell in cells if cell.name in watcher.written_at} - set(overwritten)
    unread = (cell for cell in cells if cell in rewritten or not used.isdisjoint(map(id, cell.faked.values())))
    for found in dict.fromkeys([*_was_read(watcher, replaced), *unread]):
        if isinstance(found, Holder):
            if found.kind != "namespace" or isinstance(found.content, Attributes):
                guard.containers.append(found.content)
                guard.lengths.append(len(found.content))
            if found.kind == "items" and isinstance(found.content, dict) and len(found.content) > 1:
                guard.checks.append(partial(_has_keys, found.content, list(found.content)))
        else:
            _guard_cell(found, found in replaced, guard, slots)
    readable = (set, numpy.ndarray, ContextVar)
    guard.checks += [
        partial(_has_state, value, state) for value, state, _ in watcher.others if isinstance(value, readable)
    ]
    guard.checks += [answer.holds for answer in watcher.answers.values()]
    return guard, slots


def _guard_cell(cell: Cell, is_replaced: bool, guard: Guard, slots: Places) -> None:
    place = cell.holder, cell.key
    if () in cell.faked:
        slots.add(*place)
        return
    for path in cell.faked:
        slots.add(Inside(*place), path)
    if is_replaced:
        guard.checks.append(partial(_has_outline, *place, _outline(cell.before)))
    elif cell.faked:
        blanks = dict.fromkeys(cell.faked)
        guard.checks.append(partial(_has_other_items, *place, blanks, with_tensors(cell.before, blanks)))
    elif cell.before is not MISSING:
        guard.places.add(*place)
        guard.values.append(cell.before)


def build_backward_guard(watcher: Watcher, overwritten: list[Cell]) -> Guard:
    """The numbers, variables and files that the model's own backward code read, which may yet change after forward."""
    guard = Guard(checks=[answer.holds for answer in watcher.answers.values() if answer.in_backward])
    for found in _was_read(watcher, set(overwritten)):
        if isinstance(found, Cell) and found.name in watcher.read_in_backward - {"training"}:
            is_setting = isinstance(found.before, int | float) or isinstance(found.holder, Environment)
            if is_setting and found not in overwritten:
                guard.places.add(found.holder, found.key)
                guard.values.append(found.before)
    return guard


def _has_keys(container: dict, keys: list) -> bool:
    return list(container) == keys
