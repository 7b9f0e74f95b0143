"""The memory simulator of `schedule`, in a form that can judge a small edit in about a microsecond.

Steps sit in a sparse row of slots. Each value has a sorted list of events, from which its lifetimes follow. A copy
of the lists as last accepted serves to undo an edit, and to turn it into changes to memory from some slot onwards.
"""

from collections import namedtuple

import numba
import numpy

# An event is slot * 4 + one of these.
READ, OVERWRITE, WRITE = 0, 1, 2
# As numpy integers, or numba would compile a function once more for each constant that it is given.
EMPTY, BEFORE, AFTER = numpy.int64(-1), numpy.int64(-1), numpy.int64(1)
BLOCK = 32
SPARE_EVENTS = 8  # for each value, between one laying out and the next
SPACING = 6  # slots to a step
_SURCHARGE = 32  # one part in this many of the budget

# Columns of `Timeline.recipes`, whose lists lie in `Timeline.lists`.
INPUTS, OUTPUTS, END, WORKSPACE, OVERWRITES, FIRST_PART, LAST_PART, PINNED, TWIN, ANCHOR, HOME = range(11)
# Columns of `Timeline.values`.
SIZE, PRODUCERS, PRODUCERS_END, USUAL, EVENTS, COUNT, ROOM, TOUCHED, ACCEPTED_COUNT = range(9)
# Entries of `Timeline.counters`.
EDITS, TOUCHES, CHANGES = range(3)
MOST_EDITS, MOST_TOUCHES, MOST_CHANGES = 64, 1024, 16384

Timeline = namedtuple(
    "Timeline",
    "recipes values lists seconds "  # the problem
    "slots parts events accepted memory lift tallest "  # the plan
    "prices culprits edits touched changes counters",  # the search
)

# The functions allocate nothing, so numba need not count references. That, or passing a Timeline to a function that
# is not inlined, would double their time.
_options = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
compiled = numba.njit(forceinline=True, no_cpython_wrapper=True, **_options)
entry_point = numba.njit(cache=True, nogil=True, **_options)


@compiled
def note_change(t, slot, amount):
    n = t.counters[CHANGES]
    if amount != 0:
        t.changes[n, 0], t.changes[n, 1] = slot, amount
        t.counters[CHANGES] = min(n + 1, MOST_CHANGES - 1)


@compiled
def note_lifetimes(t, events, first, last, end, size):
    """Notes where the events from `first` up to `last` begin or end a lifetime. The value's list stops at `end`."""
    for i in range(first, last):
        slot, kind = events[i] >> 2, events[i] & 3
        if kind == WRITE:
            note_change(t, slot, size)
        if i + 1 == end or events[i + 1] & 3 == WRITE:
            note_change(t, slot + (kind != OVERWRITE), -size)


@compiled
def note_difference(t, value):
    """Notes how the value's lifetimes differ from the accepted ones, passing over the events that both lists share."""
    first, size = t.values[value, EVENTS], t.values[value, SIZE]
    end, old_end = first + t.values[value, COUNT], first + t.values[value, ACCEPTED_COUNT]
    last, old_last = end, old_end
    while min(last, old_last) > first and t.events[last - 1] == t.accepted[old_last - 1]:
        last, old_last = last - 1, old_last - 1
    while first + 1 < min(last, old_last) and t.events[first] == t.accepted[first]:
        if t.events[first + 1] != t.accepted[first + 1]:
            break
        first += 1
    note_lifetimes(t, t.accepted, first, old_last, old_end, -size)
    note_lifetimes(t, t.events, first, last, end, size)


@compiled
def accept_events(t, value):
    t.values[value, ACCEPTED_COUNT] = t.values[value, COUNT]
    for i in range(t.values[value, EVENTS], t.values[value, EVENTS] + t.values[value, COUNT]):
        t.accepted[i] = t.events[i]


@compiled
def events_before(t, value, slot):
    """The index of the value's first event at or after `slot`."""
    i = t.values[value, EVENTS]
    end = i + t.values[value, COUNT]
    while i < end and t.events[i] >> 2 < slot:
        i += 1
    return i


@compiled
def is_read_after(t, value, slot):
    i = events_before(t, value, slot + 1)
    return i < t.values[value, EVENTS] + t.values[value, COUNT] and t.events[i] & 3 != WRITE


@compiled
def set_slot(t, slot, recipe):
    """Puts `recipe` in an empty slot, or empties the slot."""
    adding = recipe != EMPTY
    r = recipe if adding else t.slots[slot]
    for j in range(t.recipes[r, INPUTS], t.recipes[r, END]):
        value = t.lists[j]
        i = events_before(t, value, slot)
        end = t.values[value, EVENTS] + t.values[value, COUNT]
        if adding:
            for k in range(end, i, -1):
                t.events[k] = t.events[k - 1]
            is_input = j < t.recipes[r, OUTPUTS]
            t.events[i] = slot * 4 + ((OVERWRITE if value == t.recipes[r, OVERWRITES] else READ) if is_input else WRITE)
        else:
            for k in range(i, end - 1):
                t.events[k] = t.events[k + 1]
        t.values[value, COUNT] += 1 if adding else -1
    t.slots[slot] = recipe


@compiled
def edit(t, slot, recipe):
    """`set_slot`, noted so that it can be judged and undone. False if the edit has grown too large."""
    r = recipe if recipe != EMPTY else t.slots[slot]
    start, end = t.recipes[r, INPUTS], t.recipes[r, END]
    if t.counters[EDITS] == MOST_EDITS or t.counters[TOUCHES] + end - start > MOST_TOUCHES:
        return False
    for j in range(start, end):
        value = t.lists[j]
        if recipe != EMPTY and t.values[value, COUNT] == t.values[value, ROOM]:
            return False
        if not t.values[value, TOUCHED]:
            t.values[value, TOUCHED] = 1
            t.touched[t.counters[TOUCHES]] = value
            t.counters[TOUCHES] += 1
    n = t.counters[EDITS]
    t.edits[n, 0], t.edits[n, 1], t.edits[n, 2] = slot, t.slots[slot], recipe
    t.counters[EDITS] += 1
    set_slot(t, slot, recipe)
    return True


@compiled
def added_seconds(t):
    total = 0.0
    for n in range(t.counters[EDITS]):
        total += t.seconds[t.edits[n, 2]] if t.edits[n, 2] != EMPTY else -t.seconds[t.edits[n, 1]]
    return total


@compiled
def settle_changes(t):
    """Lists the edit's changes to memory, by slot. False if there are too many."""
    for n in range(t.counters[EDITS]):
        slot, before, after = t.edits[n, 0], t.edits[n, 1], t.edits[n, 2]
        workspace = t.recipes[after, WORKSPACE] if after != EMPTY else -t.recipes[before, WORKSPACE]
        note_change(t, slot, workspace)
        note_change(t, slot + 1, -workspace)
    for n in range(t.counters[TOUCHES]):
        note_difference(t, t.touched[n])
    count = 0
    for n in range(t.counters[CHANGES]):
        slot, amount = t.changes[n, 0], t.changes[n, 1]
        i = count
        while i > 0 and t.changes[i - 1, 0] > slot:
            i -= 1
        if i > 0 and t.changes[i - 1, 0] == slot:
            t.changes[i - 1, 1] += amount
            continue
        for k in range(count, i, -1):
            t.changes[k, 0], t.changes[k, 1] = t.changes[k - 1, 0], t.changes[k - 1, 1]
        t.changes[i, 0], t.changes[i, 1] = slot, amount
        count += 1
    complete = t.counters[CHANGES] < MOST_CHANGES - 1
    t.counters[CHANGES] = count
    return complete


@compiled
def excess(above, budget):
    """The bytes above the budget, plus a surcharge for any at all, or the last few would never be worth removing."""
    return above + budget // _SURCHARGE if above > 0 else 0


@compiled
def added_excess(t, budget):
    """How much the edit adds to the sum of the excess over all slots: plainly, and at `prices`."""
    total, priced, level = 0, 0.0, 0
    for n in range(t.counters[CHANGES] - 1):
        level += t.changes[n, 1]
        start, end = t.changes[n, 0], t.changes[n + 1, 0]
        for block in range(start // BLOCK, (end - 1) // BLOCK + 1 if level else 0):
            above = t.lift[block] - budget
            if t.tallest[block] + above + max(level, 0) > 0:
                added = 0
                for slot in range(max(start, block * BLOCK), min(end, (block + 1) * BLOCK)):
                    added += excess(t.memory[slot] + above + level, budget) - excess(t.memory[slot] + above, budget)
                total += added
                priced += added * t.prices[block]
    return total, priced


@compiled
def commit(t):
    """A slot's memory is `memory` plus its block's `lift`, so a long change touches only the blocks at its ends."""
    level = 0
    for n in range(t.counters[CHANGES] - 1):
        level += t.changes[n, 1]
        start, end = t.changes[n, 0], t.changes[n + 1, 0]
        for block in range(start // BLOCK, (end - 1) // BLOCK + 1 if level else 0):
            first, last = block * BLOCK, (block + 1) * BLOCK
            if start <= first and last <= end:
                t.lift[block] += level
                continue
            tallest = numpy.iinfo(numpy.int64).min
            for slot in range(first, last):
                t.memory[slot] += level * (start <= slot < end)
                tallest = max(tallest, t.memory[slot])
            t.tallest[block] = tallest
    for n in range(t.counters[TOUCHES]):
        accept_events(t, t.touched[n])
    forget(t)


@compiled
def undo(t):
    for n in range(t.counters[EDITS] - 1, -1, -1):
        t.slots[t.edits[n, 0]] = t.edits[n, 1]
    for n in range(t.counters[TOUCHES]):
        value = t.touched[n]
        t.values[value, COUNT] = t.values[value, ACCEPTED_COUNT]
        for i in range(t.values[value, EVENTS], t.values[value, EVENTS] + t.values[value, COUNT]):
            t.events[i] = t.accepted[i]
    forget(t)


@compiled
def forget(t):
    for n in range(t.counters[TOUCHES]):
        t.values[t.touched[n], TOUCHED] = 0
    t.counters[EDITS] = t.counters[TOUCHES] = t.counters[CHANGES] = 0


@entry_point
def lay_out(t, steps):
    """Starts afresh with `steps`, evenly spaced."""
    for slot in range(len(t.slots)):
        t.slots[slot], t.memory[slot], t.parts[slot] = EMPTY, 0, len(t.recipes)
    for value in range(len(t.values)):
        t.values[value, COUNT], t.values[value, ROOM] = 0, SPARE_EVENTS
    for recipe in steps:
        for j in range(t.recipes[recipe, INPUTS], t.recipes[recipe, END]):
            t.values[t.lists[j], ROOM] += 1
    for value in range(1, len(t.values)):
        t.values[value, EVENTS] = t.values[value - 1, EVENTS] + t.values[value - 1, ROOM]
    part = 0
    for index, recipe in enumerate(steps):
        for slot in range(index * SPACING, (index + 1) * SPACING):
            t.parts[slot] = part
        part += t.recipes[recipe, FIRST_PART] < 0
        set_slot(t, slot, recipe)
        t.memory[slot] += t.recipes[recipe, WORKSPACE]
        t.memory[slot + 1] -= t.recipes[recipe, WORKSPACE]
    for value in range(len(t.values)):
        accept_events(t, value)
        first = t.values[value, EVENTS]
        end = first + t.values[value, COUNT]
        note_lifetimes(t, t.events, first, end, end, t.values[value, SIZE])
        for n in range(t.counters[CHANGES]):
            t.memory[t.changes[n, 0]] += t.changes[n, 1]
        t.counters[CHANGES] = 0
    for slot in range(len(t.slots)):
        t.memory[slot] += t.memory[slot - 1] if slot else 0
        t.lift[slot // BLOCK] = 0
        t.tallest[slot // BLOCK] = max(t.memory[slot], t.tallest[slot // BLOCK] if slot % BLOCK else 0)


def new_timeline(
    recipes: numpy.ndarray, values: numpy.ndarray, lists: numpy.ndarray, seconds: numpy.ndarray, steps: numpy.ndarray
) -> Timeline:
    blocks = len(steps) * SPACING // BLOCK + 2
    events = int((recipes[steps, END] - recipes[steps, INPUTS]).sum()) + SPARE_EVENTS * len(values)
    shapes = {
        **dict.fromkeys(["slots", "parts", "memory"], blocks * BLOCK),
        **dict.fromkeys(["lift", "tallest"], blocks),
        **dict.fromkeys(["events", "accepted"], events),
        **{
            "culprits": 100,
            "edits": (MOST_EDITS, 3),
            "touched": MOST_TOUCHES,
            "changes": (MOST_CHANGES, 2),
        },
    }
    scratch = {name: numpy.empty(shape, numpy.int64) for name, shape in shapes.items()}
    state = numpy.zeros((len(values), ACCEPTED_COUNT + 1), numpy.int64)
    state[:, :EVENTS] = values[:, :EVENTS]
    t = Timeline(
        recipes, state, lists, seconds, prices=numpy.ones(blocks), counters=numpy.zeros(3, numpy.int64), **scratch
    )
    lay_out(t, steps)
    return t


def steps_in(slots: numpy.ndarray) -> numpy.ndarray:
    return slots[slots != EMPTY]
