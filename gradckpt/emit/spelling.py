"""How ops, literals and the model's own names are written in Python."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.errors import GradckptError
from gradckpt.ops import aten
from gradckpt.spec import Spec
from gradckpt.units import format_bytes

WIDTH = 120
# Overloads whose Python function or method takes the schema's arguments as they are.
_FUNCTIONS = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default),
    *(aten.relu.default, aten.relu_.default, aten.sigmoid.default, aten.tanh.default, aten.cat.default),
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.clone.default, aten.mean.dim),
    *(aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.native_layer_norm.default),
    *(aten.add.out, aten.sub.out, aten.mul.out, aten.div.out, aten._convolution.default),
}
_METHODS = {
    *(aten.view.default, aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.select.int, aten.detach.default, aten.as_strided.default),
    *(aten.add_.Tensor, aten.mul_.Tensor, aten.copy_.default),
}
_DEFAULTS = {"layout": torch.strided, "pin_memory": False}


def plain_text(text: str) -> str:
    """Text from the model, made harmless inside a comment or a docstring."""
    return "".join(letter if letter.isprintable() and letter not in '"\\' else "?" for letter in text)


def literal(value: Any, name: Callable[[Node], str]) -> str:
    match value:
        case Node():
            return name(value)
        case list() | tuple():
            return f"[{', '.join(literal(item, name) for item in value)}]"
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case complex():
            return f"complex({literal(value.real, name)}, {literal(value.imag, name)})"
        case torch.device():
            return f'torch.device("{value}")'
        case torch.dtype() | torch.memory_format() | torch.layout():
            return str(value)
        case None | bool() | int() | float() | str():
            return repr(value)
    raise GradckptError(f"an op takes a {type(value).__name__}, which cannot be written to a file")


def call(target: Any, args: Sequence, kwargs: dict, name: Callable[[Node], str]) -> str:
    if target.__name__ == "getitem":
        return f"{name(args[0])}[{args[1]}]"
    parts = [literal(arg, name) for arg in args]
    parts += [f"{key}={literal(value, name)}" for key, value in kwargs.items() if _DEFAULTS.get(key, ...) is not value]
    if target is aten.convolution.default:
        return f"torch._convolution({', '.join(parts)}, *cudnn_flags())"
    if target is g.unless_ignored:
        function = "frame.unless_ignored"
    elif not isinstance(target, ops.OpOverload):
        function = target.__name__
    elif target in _METHODS:
        function = f"{parts.pop(0)}.{ops.name_of(target)}"
    elif target in _FUNCTIONS and isinstance(args[0], Node | list | tuple):
        function = f"torch.{ops.name_of(target)}"
    else:
        function = str(target) if ops.is_aten(target) else f"torch.ops.{target}"
    return f"{function}({', '.join(parts)})"


def note(op: Node, value: Node | None) -> str:
    """A trailing comment with the result's shape and size, and the line of the model that asked for it."""
    spec = value and g.spec(value)
    size = f"{spec} {format_bytes(spec.nbytes)}" if isinstance(spec, Spec) else ""
    text = ", ".join(filter(None, [size, plain_text(op.meta["origin"].place)]))
    return f"  # {text}" if text else ""


def wrapped(start: str, items: Iterable[str], end: str, indent: int = 8) -> list[str]:
    """`start`, a list of items and `end`: on one line, or with the items on lines between."""
    items = list(items)
    line = start + ", ".join(items) + end
    if len(line) + indent <= WIDTH:
        return [line]
    packed = " ".join(item.replace(" ", "\0") + "," for item in items)
    rows = textwrap.wrap(packed, WIDTH - indent - 4, break_long_words=False, break_on_hyphens=False)
    return [start, *(f"    {row}".replace("\0", " ") for row in rows), end]


def unpacking(names: Sequence[str], source: str) -> list[str]:
    return wrapped("[", names, f"] = {source}")


def take_input_vars(variables: dict[int, str], source: str) -> list[str]:
    """Lines that give names to some of the `input_vars`, a run of neighbours at a time."""
    runs: list[list[int]] = []
    for index in sorted(variables):
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    lines = []
    for run in runs:
        names = [variables[index] for index in run]
        lines += (
            unpacking(names, f"{source}[{run[0]}:{run[-1] + 1}]") if run[1:] else [f"{names[0]} = {source}[{run[0]}]"]
        )
    return lines


def function(signature: str, docstring: str, body: Sequence[str]) -> list[str]:
    lines = [*([f'"""{plain_text(docstring)}"""'] if docstring else []), *body]
    return [f"def {signature}:", *indented(lines)]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]
