"""Runs a chain of ops as one kernel: fused by Inductor, a tile at a time, or both."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradckpt import torch_private

# For each of a kernel's first outputs, the argument that it is written to. That may lie beyond the body's own.
Places = tuple[int, ...]

_MOST_COMPILED = 2048
_compiled: OrderedDict[Hashable, Callable] = OrderedDict()
_interceptor: ContextVar[Callable | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepting_fused_kernels(
    interceptor: Callable[["Kernel", Sequence[Tensor], Places], list[Tensor]],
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
        self._arity = code.co_argcount
        self._results: dict[Hashable, list[Tensor]] = {}

    def __call__(self, *args: Tensor, into: int | None = None) -> Tensor | list[Tensor]:
        """With `into`, the first output takes the place of that argument."""
        places = () if into is None else (into,)
        if self.fused:
            outputs = (_interceptor.get() or Kernel.compiled)(self, args, places)
        else:
            outputs = self._by_tiles(partial(self.plain, lay_out=False), args, places)
        return outputs[0] if len(outputs) == 1 else outputs

    def plain(self, args: Sequence[Tensor], places: Places, lay_out: bool = True) -> list[Tensor]:
        """The body's own aten ops, on the whole of each argument."""
        result = self.body(*args[: self._arity])
        outputs = list(result) if isinstance(result, tuple) else [result]
        del result
        for index, place in enumerate(places):
            outputs[index] = args[place].copy_(outputs[index])
        for index in range(len(places), len(outputs) if lay_out else 0):
            outputs[index] = _empty(outputs[index].shape, self.orders[index], outputs[index]).copy_(outputs[index])
        return outputs

    def compiled(self, args: Sequence[Tensor], places: Places) -> list[Tensor]:
        return self._by_tiles(self._run_compiled, args, places)

    def _run_compiled(self, args: Sequence[Tensor], places: Places) -> list[Tensor]:
        key = self._key(args, places)
        if key not in _compiled:
            _remember({key: self._compile(args, places)})
        return [*(args[place] for place in places), *_compiled[key](*args)]

    def _key(self, args: Sequence[Tensor], places: Places) -> Hashable:
        return self._identity, places, torch.get_num_threads(), torch_private.cudnn_flags(), _signature(args)

    def _compile(self, args: Sequence[Tensor], places: Places) -> Callable:
        # Returning an argument that was overwritten would make Inductor copy it.
        return torch_private.compile_with_inductor(lambda *args: self.plain(args, places)[len(places) :], args)

    def _by_tiles(self, run: Callable, args: Sequence[Tensor], places: Places) -> list[Tensor]:
        if self.tiles == 1:
            return run(args, places)
        size = min(arg.shape[dim] for arg, dim in zip(args, self.dims) if dim is not None)
        length = -(-size // self.tiles)
        outputs = [args[place] for place in places]
        places = tuple(place for place in places if self.dims[place] == 0)
        if self.fused:
            results = list(zip(self._fake_results(args), self.orders))[len(outputs) :]
            outputs += [_empty(result.shape, order, result) for result, order in results]
        for start in range(0, size, length):
            cut = partial(_share, start=start, length=min(length, size - start), size=size)
            # Kernels sum in another order over a tensor with gaps, so a slice of channels is copied.
            sliced = [
                arg if dim is None else cut(arg, dim).clone() if dim else cut(arg, dim)
                for arg, dim in zip(args, self.dims)
            ]
            if self.fused:
                # Inductor writes each result straight to its slice.
                sliced += list(map(cut, outputs, self.output_dims))[len(places) :]
            written = (*places, *range(len(args), len(sliced)))
            tiles = run(sliced, written)
            del sliced
            for index, dim in list(enumerate(self.output_dims))[len(written) :]:
                if index == len(outputs):
                    shape = list(tiles[index].shape)
                    shape[dim] = shape[dim] * size // length
                    outputs.append(_empty(shape, self.orders[index], tiles[index]))
                cut(outputs[index], dim).copy_(tiles[index])
            del tiles
        return outputs

    def _fake_results(self, args: Sequence[Tensor]) -> list[Tensor]:
        key = _signature(args)
        if key not in self._results:
            self._results[key] = torch_private.call_on_fakes(lambda *args: self.plain(args, ()), args)
        return self._results[key]


def compile_together(calls: Iterable[Callable[[], object]]) -> None:
    """Compiles the fused kernels that `calls` would run, on all cores, and runs none."""
    started: dict[Hashable, Callable] = {}

    def start(kernel: Kernel, args: Sequence[Tensor], places: Places) -> list[Tensor]:
        key = kernel._key(args, places)
        if key not in _compiled and key not in started:
            started[key] = kernel._compile(args, places)
        return []

    def start_tiles(kernel: Kernel, args: Sequence[Tensor], places: Places) -> list[Tensor]:
        return kernel._by_tiles(partial(start, kernel), args, places)

    with torch_private.building_in_the_background(), intercepting_fused_kernels(start_tiles):
        for call in calls:
            call()
    _remember(started)


def _remember(compiled: dict[Hashable, Callable]) -> None:
    _compiled.update(compiled)
    while len(_compiled) > _MOST_COMPILED:
        _compiled.popitem(last=False)


def _share(tensor: Tensor, dim: int, start: int, length: int, size: int) -> Tensor:
    """A tensor may have several rows for each of the `size` that are being shared out, or the other way round."""
    return tensor.narrow(dim, start * tensor.shape[dim] // size, length * tensor.shape[dim] // size)


def _signature(args: Sequence[Tensor]) -> Hashable:
    return tuple([(arg.shape, arg.stride(), arg.dtype, arg.device) for arg in args])


def _empty(shape: Sequence[int], order: list[int], like: Tensor) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def kernel(**manner: object) -> Callable[[Callable], Kernel]:
    return partial(Kernel, **manner)  # type: ignore[arg-type]
