"""One Triton launch that takes the checksums of any number of tensors, given a table with a row for each."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS_PER_ROW, _BLOCK = 128, 2048


def describe(address: int, runs: Sequence[tuple[int, int]]) -> tuple[int, list[int]]:
    """The bytes to read at a time, and the row: checksum, address, words, then the size and stride of each run."""
    (length, _), *outer = runs
    word = 1 if (address | length) % 4 or (outer and any(stride % 4 for _, stride in outer)) else 4
    if not outer:
        return word, [0, address, length // word]
    in_words = [length // word, 1, *(number for size, stride in outer for number in (size, stride // word))]
    return word, [0, address, math.prod(in_words[::2]), *in_words]


def add_up(table: Tensor, word: int) -> None:
    """Fills in the first column."""
    rows, columns = table.shape
    _add_up[rows, _PROGRAMS_PER_ROW](table, word, (columns - 3) // 2, _BLOCK)


@triton.jit
def _add_up(table: tl.tensor, WORD: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = table + tl.program_id(0) * (3 + 2 * RUNS)
    words = tl.load(row + 1).to(tl.pointer_type(tl.uint32 if WORD == 4 else tl.uint8))
    count = tl.load(row + 2)
    start = tl.program_id(1).to(tl.int64) * BLOCK
    if start < count:
        total = tl.zeros([BLOCK], tl.uint64)
        while start < count:
            index = start + tl.arange(0, BLOCK)
            offset = index
            if RUNS > 0:
                rest = index
                offset = index * 0
                for run in tl.static_range(RUNS):
                    size = tl.load(row + 3 + 2 * run)
                    offset += rest % size * tl.load(row + 4 + 2 * run)
                    rest = rest // size
            # Each word is scrambled with its place by SplitMix64's bijection, so changes do not cancel in the sum.
            mixed = index.to(tl.uint64) << 32 | tl.load(words + offset, index < count, 0).to(tl.uint64)
            mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9
            mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB
            total += mixed ^ mixed >> 31
            start += tl.num_programs(1) * BLOCK
        tl.atomic_add(row, tl.sum(total).to(tl.int64), sem="relaxed")
