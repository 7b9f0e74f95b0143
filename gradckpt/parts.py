"""When a model is refused, finds the largest submodules that would compile."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch.nn import Module

from gradckpt.errors import GradckptError
from gradckpt.nested import Flattened
from gradckpt.spec import Spec
from gradckpt.trace import survey_calls, trace_step

_MOST_NAMED = 4


@contextmanager
def suggesting_parts(model: Module, args: Sequence, kwargs: dict | None) -> Iterator[None]:
    try:
        yield
    except GradckptError as error:
        parts = sorted(_compilable(model, "", survey_calls(model, args, kwargs)), key=lambda part: -_weights(part[1]))
        if parts:
            more = f" and {len(parts) - _MOST_NAMED} more" * (len(parts) > _MOST_NAMED)
            names = ", ".join(path for path, _ in parts[:_MOST_NAMED])
            error.detail = f"{error.detail}\nThe largest submodules that would compile: {names}{more}.".lstrip()
            error.hint += f"\n  or compile just a part: `{_one_liner(parts[0][0])}`"
        raise


def _one_liner(path: str) -> str:
    place = "model" + "".join(f"[{name}]" if name.isdigit() else f".{name}" for name in path.split("."))
    return f"{place} = gradckpt.compile({place})"


def _weights(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _compilable(parent: Module, path: str, calls: dict[Module, Flattened]) -> Iterator[tuple[str, Module]]:
    for name, child in parent.named_children():
        # A single layer has nothing to replay.
        if next(child.children(), None) is None:
            continue
        if child in calls and _traces(child, calls[child]):
            yield path + name, child
        else:
            yield from _compilable(child, f"{path}{name}.", calls)


def _traces(module: Module, call: Flattened) -> bool:
    with suppress(RuntimeError), torch.enable_grad():
        tensors = (Spec.of(fake).for_gradient().empty().requires_grad_(fake.requires_grad) for fake in call.tensors)
        inputs = (tensor.clone() if tensor.requires_grad else tensor for tensor in tensors)
        return trace_step(module, *call.rebuild(inputs)).needs_gradients
    return False
