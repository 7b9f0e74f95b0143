"""A tensor without its data."""

import math
from dataclasses import dataclass
from typing import Self

import torch

_SHORT_DTYPES = [("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")]


@dataclass(frozen=True, slots=True)
class Spec:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def contiguous(self) -> "Spec":
        stride = [math.prod(max(size, 1) for size in self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        return Spec(self.shape, tuple(stride), self.dtype, self.device)

    def for_gradient(self) -> "Spec":
        """The layout that this tensor's incoming gradient is traced with."""
        return self if self.is_dense else self.contiguous()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of elements from the first to the last in storage."""
        return self.numel and 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride))

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def order(self) -> tuple[int, ...]:
        """Dimensions from outermost to innermost in memory."""
        return tuple(sorted(range(len(self.shape)), key=lambda dim: (-self.stride[dim], self.shape[dim] == 1)))

    @property
    def is_dense(self) -> bool:
        expected = 1
        for dim in reversed(self.order):
            if self.shape[dim] != 1 and self.stride[dim] != expected:
                return False
            expected *= self.shape[dim]
        return True

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        for long, short in _SHORT_DTYPES:
            dtype = dtype.replace(long, short)
        return f"{dtype}[{','.join(map(str, self.shape))}]"
