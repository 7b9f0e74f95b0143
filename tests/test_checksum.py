"""Each way of taking a checksum sees every element of a tensor, and nothing around it."""

import os
import subprocess
import sys

import pytest
import torch

from gradckpt.runtime import checksum

VIEWS = {
    "whole": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "one element": lambda x: x[1, 1, 1],
    "at an odd address": lambda x: x.view(-1)[1:8],
    "rows with gaps": lambda x: x[:, 1:, :2],
    "every other": lambda x: x[::2, ::2, 1::2],
    "expanded": lambda x: x[1, :, :1].expand(5, -1, 7),
    "overlapping": lambda x: x.view(-1)[:9].unfold(0, 4, 2),
    "empty": lambda x: x[:, :0],
}


def assert_sees_exactly_its_elements(checksums, device="cpu"):
    for dtype in (torch.bool, torch.bfloat16, torch.float32, torch.complex128):
        # The first is left alone, and each of the others has one element changed.
        memory = torch.zeros(37, 36, dtype=dtype, device=device)
        memory[1:].fill_diagonal_(1)
        for name, view in VIEWS.items():
            first, *others = checksums([view(row.view(3, 3, 4)) for row in memory])
            noticed = {place for place, other in enumerate(others) if other != first}
            assert noticed == set(view(torch.arange(36).view(3, 3, 4)).flatten().tolist()), (dtype, name)


def assert_changes_do_not_cancel(checksums, device="cpu"):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        x = torch.linspace(-1, 1, 300_000, dtype=dtype, device=device)
        changed = [x.clone() for _ in range(5)]
        changed[0][[1, 3]] *= -1
        changed[1][[0, -1]] *= -1
        changed[2][[0, 2**18]] = x[[2**18, 0]]
        changed[3].clamp_(-0.99, 0.99)
        changed[4][-1] = 2
        found = checksums([x.clone(), x, -x, x.flip(0).roll(4), *changed])
        assert found[0] == found[1]
        assert len(set(found)) == len(found) - 1, dtype


CHECKS = [assert_sees_exactly_its_elements, assert_changes_do_not_cancel]


def on_host(tensors):
    return list(map(checksum.on_host, tensors))


@pytest.mark.parametrize("check", CHECKS)
def test_on_the_host(check):
    check(on_host)


def test_a_tensor_with_gaps_is_copied_in_pieces(monkeypatch):
    monkeypatch.setattr(checksum, "_PIECE", 5)
    assert_sees_exactly_its_elements(on_host)


def test_memory_can_still_be_freed_in_place_and_is_then_not_read():
    x = torch.ones(1000)
    assert checksum.on_host(x[10:]) is not None
    x.untyped_storage().resize_(0)
    assert checksum.on_host(x) is None


def test_the_kernel_in_tritons_interpreter():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


if __name__ == "__main__":  # Triton reads its switch when it is imported
    from gradckpt.runtime import checksum_kernel

    def interpreted(tensors):
        runs = (checksum.byte_runs(each.shape, each.stride(), each.element_size()) for each in tensors)
        words, rows = zip(*map(checksum_kernel.describe, map(torch.Tensor.data_ptr, tensors), runs))
        assert len(set(words)) == 1
        table = torch.tensor(rows)
        checksum_kernel.add_up(table, words[0])
        return table[:, 0].tolist()

    for launch, check in zip([(1, 32), (3, 2**15)], CHECKS):
        checksum_kernel._PROGRAMS_PER_ROW, checksum_kernel._BLOCK = launch
        check(interpreted)
