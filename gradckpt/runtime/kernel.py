"""Runs a chain of ops as one kernel: fused by Inductor, a tile at a time, or both."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradckpt import torch_private

_MOST_COMPILED = 2048
_compiled: OrderedDict[Hashable, Callable] = OrderedDict()
_interceptor: ContextVar[Callable | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepting_fused_kernels(
    interceptor: Callable[["Kernel", Sequence[Tensor], int | None], list[Tensor]],
) -> Iterator[None]:
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


@dataclass(eq=False)
class Kernel:
    body: Callable
    orders: Sequence[list[int]]  # of each output's dimensions in memory
    fused: bool = False
    tiles: int = 1
    dims: Sequence[int | None] = ()  # along which to slice each argument
    output_dims: Sequence[int] = ()

    def __post_init__(self) -> None:
        code = self.body.__code__
        self._identity = repr((code.co_code, code.co_consts, code.co_names, self.orders))

    def __call__(self, *args: Tensor, into: int | None = None) -> Tensor | list[Tensor]:
        """With `into`, the first output takes the place of that argument."""
        outputs = self._run_tiles(args, into) if self.tiles > 1 else self._run(args, into)
        return outputs[0] if len(outputs) == 1 else outputs

    def _run(self, args: Sequence[Tensor], into: int | None) -> list[Tensor]:
        if not self.fused:
            return self.plain(args, into, lay_out=False)
        return (_interceptor.get() or Kernel.compiled)(self, args, into)

    def plain(self, args: Sequence[Tensor], into: int | None, lay_out: bool = True) -> list[Tensor]:
        """The body's own aten ops."""
        result = self.body(*args)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if into is not None:
            outputs[0] = args[into].copy_(outputs[0])
        for index in range(into is not None, len(outputs) if lay_out else 0):
            outputs[index] = _empty(outputs[index].shape, self.orders[index], outputs[index]).copy_(outputs[index])
        return outputs

    def compiled(self, args: Sequence[Tensor], into: int | None) -> list[Tensor]:
        key = (
            self._identity,
            into,
            torch_private.cudnn_flags(),
            *[(a.shape, a.stride(), a.dtype, a.device) for a in args],
        )
        run = _compiled.get(key)
        if run is None:
            # Returning the argument that was overwritten would make Inductor copy it.
            run = torch_private.compile_with_inductor(lambda *args: self.plain(args, into)[into is not None :], args)
            _compiled[key] = run
            if len(_compiled) > _MOST_COMPILED:
                _compiled.popitem(last=False)
        return list(run(*args)) if into is None else [args[into], *run(*args)]

    def _run_tiles(self, args: Sequence[Tensor], into: int | None) -> list[Tensor]:
        size = next(arg.shape[dim] for arg, dim in zip(args, self.dims) if dim is not None)
        length = -(-size // self.tiles)
        outputs = [] if into is None else [args[into]]
        for start in range(0, size, length):
            cut = partial(torch.narrow, start=start, length=min(length, size - start))
            # Kernels sum in another order over a tensor with gaps, so a slice of channels is copied.
            sliced = (
                arg if dim is None else cut(arg, dim).clone() if dim else cut(arg, dim)
                for arg, dim in zip(args, self.dims)
            )
            in_place = into is not None and self.dims[into] == 0
            tiles = self._run(list(sliced), into if in_place else None)
            for index, dim in list(enumerate(self.output_dims))[in_place:]:
                if index == len(outputs):
                    shape = (*tiles[index].shape[:dim], size, *tiles[index].shape[dim + 1 :])
                    outputs.append(_empty(shape, self.orders[index], tiles[index]))
                cut(outputs[index], dim).copy_(tiles[index])
            del tiles
        return outputs


def _empty(shape: Sequence[int], order: list[int], like: Tensor) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def kernel(**manner: object) -> Callable[[Callable], Kernel]:
    return partial(Kernel, **manner)  # type: ignore[arg-type]
