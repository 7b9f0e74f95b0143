"""What a user would do without gradckpt."""

import copy
import math
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from gradckpt import torch_private
from gradckpt.errors import GradckptError
from gradckpt.profiling.blocks import Structure, layers_of
from gradckpt.profiling.methods import Method, original_forward, replaced_forwards
from gradckpt.profiling.request import Peer
from gradckpt.profiling.subject import Subject
from gradckpt.profiling.text import count_of


def peer_method(subject: Subject, peer: Peer) -> Method | None:
    """None where the peer does not apply to this model."""
    if peer.kind == "compile":
        return _torch_compile(subject, peer)
    structure = Structure(subject.model, subject.eager_plan)
    return (_per_block if peer.kind == "blocks" else _sequential)(subject, peer.name, structure)


def around_blocks(structure: Structure) -> dict[nn.Module, Callable]:
    forwards: dict[nn.Module, Callable] = {}
    for block in structure.blocks():
        forward = partial(_on_copies, block.forward) if structure.overwrites_its_input(block) else block.forward
        forwards[block] = partial(_checkpointed, forward)
    return forwards


def around_chains(structure: Structure) -> dict[nn.Module, Callable]:
    """The first layer of a chain runs them all, and the others pass its result on."""
    forwards: dict[nn.Module, Callable] = {}
    for first, *others in structure.chains(structure.blocks()):
        forwards |= dict.fromkeys(others, _unchanged)
        forwards[first] = partial(_checkpointed, partial(_in_turn, [layer.forward for layer in (first, *others)]))
    return forwards


def _per_block(subject: Subject, name: str, structure: Structure) -> Method | None:
    blocks, chains = around_blocks(structure), around_chains(structure)
    note = f"torch.utils.checkpoint around {count_of(len(blocks), 'block')}"
    if runs := sum(forward is not _unchanged for forward in chains.values()):
        try:
            return _with_forwards(subject, name, blocks | chains, f"{note} and {count_of(runs, 'run')} of loose layers")
        except GradckptError:
            pass  # Python came between two layers where no op shows it, as in `norm(lstm(x)[0])`
    return _with_forwards(subject, name, blocks, note) if blocks else None


def _sequential(subject: Subject, name: str, structure: Structure) -> Method | None:
    sequence = structure.main_sequence()
    if sequence is None:
        return None
    groups: list[list[nn.Module]] = []
    for layer in layers_of(sequence):
        if groups and structure.overwrites_its_input(layer):
            groups[-1].append(layer)
        else:
            groups.append([layer])
    segments = math.ceil(math.sqrt(len(groups)))
    functions = [partial(_in_turn, group) for group in groups]
    forward = partial(checkpoint_sequential, functions, segments, use_reentrant=False)
    path = next(path for path, module in structure.modules.items() if module is sequence)
    note = f"{count_of(segments, 'segment')} over {path or 'the model'}"
    return _with_forwards(subject, name, {sequence: forward}, note)


def _with_forwards(subject: Subject, name: str, new_forwards: dict[nn.Module, Any], note: str) -> Method:
    with replaced_forwards(new_forwards):
        plan = subject.plan_as_it_stands()
    ratio = plan.seconds / subject.eager_plan.seconds
    return Method(name, original_forward(subject.model), plan, ratio, new_forwards, note=note)


def _checkpointed(forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    # The caller may go on appending to a list that it passed, as DenseNet does.
    args = tuple(copy.copy(arg) if type(arg) in (list, dict) else arg for arg in args)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _on_copies(forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*(arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)


def _in_turn(functions: Sequence[Callable], first: Any, /, *args: Any, **kwargs: Any) -> Any:
    value = functions[0](first, *args, **kwargs)
    for function in functions[1:]:
        value = function(value)
    return value


def _unchanged(value: Any) -> Any:
    return value


def _torch_compile(subject: Subject, peer: Peer) -> Method:
    model = subject.model

    def forward(*args: Any, **kwargs: Any) -> Any:
        return model.forward(*args, **kwargs)

    # Dynamo caches by code object, and gives up on one that it has compiled eight times.
    fresh = types.FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
    backend = torch_private.inductor_backend(1.0 if peer.memory_budget is None else peer.memory_budget)
    validates = torch_private.distributions_validate()
    compiled = torch.compile(fresh, backend=backend, dynamic=False)
    # torch.compile turns this off for the whole process.
    torch.distributions.Distribution.set_default_validate_args(validates)
    return Method(peer.name, compiled, compiles=True)
