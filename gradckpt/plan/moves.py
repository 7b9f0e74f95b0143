"""The edits that refinement tries, and the annealing loop that accepts or undoes them."""

import math

import numpy

from gradckpt.plan.timeline import (
    AFTER,
    ANCHOR,
    BEFORE,
    BLOCK,
    CHANGES,
    COUNT,
    EDITS,
    EMPTY,
    END,
    EVENTS,
    FIRST_PART,
    HOME,
    INPUTS,
    LAST_PART,
    OUTPUTS,
    OVERWRITES,
    PINNED,
    PRODUCERS,
    PRODUCERS_END,
    SIZE,
    SPACING,
    TOUCHES,
    TWIN,
    USUAL,
    WRITE,
    added_excess,
    added_seconds,
    commit,
    compiled,
    edit,
    entry_point,
    events_before,
    excess,
    is_read_after,
    settle_changes,
    undo,
)

_REACH = 16 * SPACING
_FOCUS = 0.3  # the share of moves spent on a place that is over the budget


@compiled
def _uniform(rng):
    """SplitMix64, so that a seed gives the same plan with any numba."""
    rng[0] += numpy.uint64(0x9E3779B97F4A7C15)
    z = (rng[0] ^ (rng[0] >> numpy.uint64(30))) * numpy.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> numpy.uint64(27))) * numpy.uint64(0x94D049BB133111EB)
    return (z >> numpy.uint64(11)) / 2.0**53


@compiled
def _below(rng, count):
    return int(_uniform(rng) * count)


@compiled
def _free_slot(t, start, direction):
    for distance in range(_REACH):
        slot = start + direction * distance
        if not 0 <= slot < len(t.slots):
            break
        if t.slots[slot] == EMPTY:
            return slot
    return EMPTY


@compiled
def _place(t, recipe, slot):
    if slot == EMPTY or not t.recipes[recipe, FIRST_PART] <= t.parts[slot] <= t.recipes[recipe, LAST_PART]:
        return False
    if t.recipes[recipe, TWIN] != EMPTY and is_read_after(t, t.recipes[recipe, OVERWRITES], slot):
        recipe = t.recipes[recipe, TWIN]
    return edit(t, slot, recipe)


@compiled
def _any_producer(t, rng, value, usual_share):
    first, end = t.values[value, PRODUCERS], t.values[value, PRODUCERS_END]
    if first == end:
        return EMPTY
    return t.values[value, USUAL] if _uniform(rng) < usual_share else t.lists[first + _below(rng, end - first)]


@compiled
def _supply(t, rng, value, before):
    """Computes `value` for the step in slot `before`."""
    recipe = _any_producer(t, rng, value, 0.6)
    if recipe == EMPTY:
        return False
    anchor = t.recipes[recipe, ANCHOR]
    if anchor == EMPTY or (t.recipes[recipe, OUTPUTS] < t.recipes[recipe, END] - 1 and value == anchor):
        return _place(t, recipe, _free_slot(t, before - 1, BEFORE))
    # Packing a tensor helps only if it is done early, while the tensor is there anyway.
    first = t.values[anchor, EVENTS]
    earlier = events_before(t, anchor, before) - first
    if earlier == 0:
        return False
    slot = _free_slot(t, (t.events[first + _below(rng, earlier) * (_uniform(rng) < 0.5)] >> 2) + 1, AFTER)
    return slot < before and _place(t, recipe, slot)


@compiled
def _supply_inputs(t, rng, eagerness):
    """Gives each step placed so far its inputs: by keeping them longer or, with some chance, by replaying them."""
    n = 0
    while n < t.counters[EDITS]:
        slot, recipe = t.edits[n, 0], t.edits[n, 2]
        n += 1
        if recipe == EMPTY:
            continue
        made = t.values[t.lists[t.recipes[recipe, OUTPUTS]], SIZE]
        for j in range(t.recipes[recipe, INPUTS], t.recipes[recipe, OUTPUTS]):
            value = t.lists[j]
            i = events_before(t, value, slot)
            if i == t.values[value, EVENTS]:
                if not _supply(t, rng, value, slot):
                    return False
                continue
            size = t.values[value, SIZE]
            idle = slot - (t.events[i - 1] >> 2) > 3 * SPACING and not is_read_after(t, value, slot)
            chance = eagerness if size >= made else 0.25 * eagerness if size * 64 > made else 0.1 * eagerness
            if idle and t.values[value, USUAL] != EMPTY and _uniform(rng) < chance:
                _supply(t, rng, value, slot)
    return True


@compiled
def _is_unused(t, slot):
    recipe = t.slots[slot]
    for j in range(t.recipes[recipe, OUTPUTS], t.recipes[recipe, END]):
        if is_read_after(t, t.lists[j], slot):
            return False
    return not t.recipes[recipe, PINNED]


@compiled
def _mend(t, rng):
    """Supplies what the edit left without a producer, and removes the steps that it left unused."""
    edits = -1
    while edits != t.counters[EDITS]:
        edits = t.counters[EDITS]
        for n in range(t.counters[TOUCHES]):
            value = t.touched[n]
            first = t.values[value, EVENTS]
            for i in range(first + t.values[value, COUNT] - 1, first - 1, -1):
                if t.events[i] & 3 != WRITE:
                    continue
                unread = i + 1 == first + t.values[value, COUNT] or t.events[i + 1] & 3 == WRITE
                if unread and _is_unused(t, t.events[i] >> 2) and not edit(t, t.events[i] >> 2, EMPTY):
                    return False
            orphaned = t.values[value, COUNT] > 0 and t.events[first] & 3 != WRITE
            if orphaned and not _supply(t, rng, value, t.events[first] >> 2):
                return False
    return True


@compiled
def _leeway(t, recipe, slot):
    """Where the step just taken out of `slot` may go: after its inputs are made and before its results are read."""
    low, high = 0, len(t.slots) - 1
    for j in range(t.recipes[recipe, INPUTS], t.recipes[recipe, END]):
        value = t.lists[j]
        i = events_before(t, value, slot)
        if j < t.recipes[recipe, OUTPUTS]:
            while t.events[i - 1] & 3 != WRITE:
                i -= 1
            low = max(low, (t.events[i - 1] >> 2) + 1)
        elif is_read_after(t, value, slot):
            high = min(high, (t.events[i] >> 2) - 1)
    return low, high


@compiled
def _hasten_readers(t, value, after):
    """Runs each later reader as early as it can. A tensor that is read in pieces is freed only if they all move."""
    while is_read_after(t, value, after):
        after = t.events[events_before(t, value, after + 1)] >> 2
        recipe = t.slots[after]
        if t.recipes[recipe, PINNED] or not edit(t, after, EMPTY):
            return False
        if not _place(t, recipe, _free_slot(t, _leeway(t, recipe, after)[0], AFTER)):
            return False
    return True


@compiled
def _shifted(t, rng, recipe, slot):
    low, high = _leeway(t, recipe, slot)
    kind = _uniform(rng)
    if kind < 0.4:
        return _free_slot(t, low, AFTER) if kind < 0.2 else _free_slot(t, high, BEFORE)
    if kind < 0.8:
        low, high = max(low, slot - 8 * SPACING), min(high, slot + 8 * SPACING)
    return _free_slot(t, low + _below(rng, high - low + 1), AFTER if _uniform(rng) < 0.5 else BEFORE)


@compiled
def _find_culprits(t, rng, budget):
    """Picks a slot that is over the budget, and lists the large values alive there. Returns it and their number."""
    crowded, seen = EMPTY, 0
    for slot in range(len(t.slots)):
        if t.slots[slot] != EMPTY and t.memory[slot] > budget:
            seen += 1
            crowded = slot if _below(rng, seen) == 0 else crowded
    count = 0
    for value in range(len(t.values) if seen else 0):
        if t.values[value, SIZE] * 100 > budget and count < len(t.culprits):
            i, first = events_before(t, value, crowded + 1), t.values[value, EVENTS]
            if i > first and (t.events[i - 1] >> 2 == crowded or is_read_after(t, value, crowded)):
                t.culprits[count] = value
                count += 1
    return crowded, count


@compiled
def _propose(t, rng, urn, crowded, culprits):
    focused = culprits > 0 and _uniform(rng) < _FOCUS
    value = t.culprits[_below(rng, culprits)] if focused else urn[_below(rng, len(urn))]
    first, count = t.values[value, EVENTS], t.values[value, COUNT]
    if count == 0:
        return False
    i = events_before(t, value, crowded) - 1 + int(3 * _uniform(rng)) if focused else first + _below(rng, count)
    event = t.events[min(max(i, first), first + count - 1)]
    slot, kind = event >> 2, _uniform(rng)
    recipe = t.slots[slot]
    eagerness = (0.0, 0.5, 0.8, 0.95)[int(4 * _uniform(rng))]
    if count > 3 and kind < 0.04:
        placed, eagerness = _hasten_readers(t, value, slot), 0.0
    elif event & 3 != WRITE and kind < 0.45:
        placed = _supply(t, rng, value, slot)
    elif t.recipes[recipe, PINNED] or not edit(t, slot, EMPTY):
        return False
    elif kind < 0.45:
        placed = True  # a replay is gone, and the instance before it lives longer
    elif kind < 0.75:
        placed = _place(t, recipe, _shifted(t, rng, recipe, slot))
        eagerness *= _uniform(rng) < 0.3
    else:
        other = _any_producer(t, rng, t.lists[t.recipes[recipe, OUTPUTS]], 0.0)
        placed = other != EMPTY and other != recipe and _place(t, other, slot)
    return placed and _supply_inputs(t, rng, eagerness) and _mend(t, rng)


@entry_point
def anneal_round(t, rng, urn, steps, budget, temperature, best_slots, best_seconds):
    """Tries `steps` moves. A plan that fits and beats `best_seconds` goes to `best_slots`. Returns the best time."""
    total, fines, seconds = 0, 0.0, 0.0
    for slot in range(len(t.slots)):
        total += excess(t.memory[slot] - budget, budget)
        fines += excess(t.memory[slot] - budget, budget) * t.prices[slot // BLOCK]
        seconds += t.seconds[t.slots[slot]] if t.slots[slot] != EMPTY else 0.0
    crowded, culprits = _find_culprits(t, rng, budget)
    for _ in range(steps):
        allowed = -temperature * math.log(1.0 - _uniform(rng))
        # Most edits are too slow even if they were to save every fine.
        if _propose(t, rng, urn, crowded, culprits) and added_seconds(t) - fines <= allowed and settle_changes(t):
            over, fine = added_excess(t, budget)
            slower = added_seconds(t)
            if slower + fine <= allowed:
                commit(t)
                seconds, total, fines = seconds + slower, total + over, fines + fine
                if total == 0 and seconds < best_seconds * (1 - 1e-9):
                    best_seconds = seconds
                    for slot in range(len(t.slots)):
                        best_slots[slot] = t.slots[slot]
                continue
        undo(t)
    return best_seconds


@compiled
def _displacement(t, recipe, slot, forward_parts):
    is_replay = t.recipes[recipe, HOME] < forward_parts <= t.parts[slot]
    return 0 if is_replay else abs(t.parts[slot] - t.recipes[recipe, HOME])


@entry_point
def tidy_round(t, rng, budget, forward_parts):
    """Moves each step back towards its own segment, and each replay up to its use, where the budget allows."""
    for slot in range(len(t.slots)):
        for _ in range(8):
            recipe = t.slots[slot]
            if recipe == EMPTY or t.recipes[recipe, PINNED] or not edit(t, slot, EMPTY):
                break
            target = _shifted(t, rng, recipe, slot)
            if _place(t, recipe, target) and _mend(t, rng) and settle_changes(t) and added_seconds(t) <= 1e-12:
                further = _displacement(t, recipe, target, forward_parts) - _displacement(
                    t, recipe, slot, forward_parts
                )
                area = 0.0
                for n in range(t.counters[CHANGES]):
                    area -= t.changes[n, 0] * float(t.changes[n, 1])
                if (further < 0 or (further == 0 and area < 0)) and added_excess(t, budget)[0] <= 0:
                    commit(t)
                    continue
            undo(t)
