"""Lets the original model take an eager step in a fraction of the memory, with no help from the compiler.

Only the latest tensors that autograd saves are kept. When backward needs an earlier one, forward runs again from the
start, as far as that tensor.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch

from gradckpt import torch_private


class _Reached(BaseException):
    """Not an Exception, which the model's own code might catch."""


class _Saved:
    def __init__(self, index: int) -> None:
        self.index = index
        self.tensor: torch.Tensor | None = None


class Windows:
    def __init__(self, run_again: Callable[[], Any], allowance: int, permanent: Collection[torch.Tensor]) -> None:
        """`permanent` holds the tensors that stay alive anyway."""
        self._run_again, self._allowance = run_again, allowance
        self._permanent = set(map(torch_private.storage_id, permanent))
        self._leaves = {id(tensor) for tensor in permanent if tensor.is_leaf}
        self._saved: list[weakref.ref[_Saved]] = []

    def hooks(self, until: int | None = None) -> torch.autograd.graph.saved_tensors_hooks:
        window: OrderedDict[int, tuple[int, list[weakref.ref[_Saved]]]] = OrderedDict()  # by storage
        count = total = 0

        def pack(tensor: torch.Tensor) -> _Saved | None:
            nonlocal count, total
            if until is None:
                self._saved.append(weakref.ref(saved := _Saved(count)))
            reference, count = self._saved[count], count + 1
            if (saved := reference()) and saved.tensor is None:  # type: ignore[assignment]
                # Autograd would hold such a tensor itself, and so follow `tensor.data = ...`.
                is_held = id(tensor) in self._leaves and tensor.is_leaf
                saved.tensor = tensor if is_held else tensor.detach()
                storage = torch_private.storage_id(tensor)
                if not is_held and storage not in self._permanent:
                    total += 0 if storage in window else tensor.untyped_storage().nbytes()
                    window.setdefault(storage, (tensor.untyped_storage().nbytes(), []))[1].append(reference)
                    window.move_to_end(storage)
            while total > self._allowance and len(window) > 1:
                size, references = window.popitem(last=False)[1]
                total -= size
                for dropped in filter(None, (reference() for reference in references)):
                    dropped.tensor = None
            if count - 1 == until:
                raise _Reached
            return saved if until is None else None

        return torch.autograd.graph.saved_tensors_hooks(pack, self._unpack)

    def _unpack(self, saved: _Saved) -> torch.Tensor:
        if saved.tensor is None:
            with suppress(_Reached), self.hooks(until=saved.index):
                self._run_again()
        assert saved.tensor is not None, "the model saved fewer tensors when it ran again"
        return saved.tensor
