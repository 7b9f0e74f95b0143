"""Runs the `autograd` form: `torch.utils.checkpoint`, with replays that leave the model's state alone."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint

from gradckpt import torch_private
from gradckpt.runtime.witness import Witness


@dataclass
class InputVars:
    """The `input_vars`, of which those at `changing` may be different by the time of a replay."""

    source: Any
    device: str
    changing: Collection[int] = ()
    draws: bool = False  # whether the model has random ops
    repointed: Collection[int] = ()  # those whose `.data` the model sets
    # None within a checkpoint, which reads all that those inside it read, and is replayed before them.
    witness: Witness | None = field(default_factory=Witness)

    def __getitem__(self, index: int | slice) -> Any:
        return (
            [self._get(each) for each in range(index.start, index.stop)]
            if isinstance(index, slice)
            else self._get(index)
        )

    def _get(self, index: int) -> Any:
        return self.source[index]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class _FirstRun(InputVars):
    """Notes what a checkpoint reads. It takes its variables before it changes any."""

    def __init__(self, source: InputVars) -> None:
        super().__init__(source, source.device, source.changing, source.draws, source.repointed, None)
        self.seen: dict[int, tuple[Any, int]] = {}
        self.live: dict[int, tuple[torch.Tensor, weakref.ref, int]] = {}  # the changing ones: memory and version
        self._watched: dict[int, torch.Tensor] = {}

    def _get(self, index: int) -> Any:
        value = super()._get(index)
        if index not in self.seen:
            noted = _copy(value) if index in self.changing else value
            self.seen[index] = noted, torch_private.version_of(noted)
            if index in self.changing:
                self.live[index] = value, weakref.ref(value.untyped_storage()), torch_private.version_of(value)
        return value

    def end(self) -> None:
        if self.source.witness:
            tensors = {index: value for index, (value, _) in self.seen.items() if isinstance(value, torch.Tensor)}
            steady = {index: value for index, value in tensors.items() if index not in self.changing}
            writable = {index: value for index, (value, _, _) in self.live.items() if index not in self.repointed}
            self._watched = steady | writable
            self.source.witness.watch(self._watched, values_of=steady)

    @contextmanager
    def replay(self) -> Iterator[InputVars]:
        """What the first run saw, with scratch copies of the state."""
        for value, version in self.seen.values():
            torch_private.check_version(value, version)
        if self.source.witness:
            self.source.witness.check(self._watched)
        values = {index: _copy(value) if index in self.changing else value for index, (value, _) in self.seen.items()}
        scratch = {index: values[index].data for index in self.live}  # the replay may repoint them
        try:
            yield InputVars(values, self.device, self.changing, self.draws, self.repointed, None)
        finally:
            # Autograd has saved the copies. In eager it saves the state itself, and sees later changes to `.data`.
            for index, (value, memory, version) in self.live.items():
                if value.untyped_storage() is memory() and torch_private.version_of(value) == version:
                    scratch[index].copy_(value.data)


def checkpoint(jojo: Callable, input_vars: InputVars, *activations: torch.Tensor) -> Any:
    first = _FirstRun(input_vars)
    has_run = False

    def run(_: torch.Tensor, *activations: torch.Tensor) -> Any:
        nonlocal has_run
        reading, has_run = first.replay() if has_run else nullcontext(first), True
        # The casts are in the text, so a replay must add none of its own.
        with reading as variables, torch_private.without_autocast():
            return jojo(variables, *activations)

    # Random ops on a device are replayed from the state of the devices that the arguments are on.
    anchor = torch.empty(0, device=input_vars.device)
    result = torch.utils.checkpoint.checkpoint(
        run, anchor, *activations, use_reentrant=False, preserve_rng_state=input_vars.draws
    )
    first.end()
    return result
