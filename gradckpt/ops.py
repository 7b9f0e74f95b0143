"""What an aten op does besides computing its result."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from gradckpt.torch_private import OpOverload, schema_of

aten = torch.ops.aten

# These write running statistics in training, although their schemas do not say so.
BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
_STATISTICS_WRITERS = (
    *BATCH_NORMS,
    aten.batch_norm_update_stats.default,
    aten.batch_norm_gather_stats.default,
    aten.batch_norm_gather_stats_with_counts.default,
)
CONVOLUTIONS = (aten.convolution.default, aten._convolution.default)
# Pointwise, although torch does not tag all their forms so.
_ACTIVATIONS = (
    *("elu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "softplus", "softshrink"),
    "_prelu_kernel",
)


def name_of(target: Any) -> str:
    return target.overloadpacket.__name__ if isinstance(target, OpOverload) else target.__name__


def has_tag(target: Any, tag: torch.Tag) -> bool:
    return isinstance(target, OpOverload) and tag in target.tags


def is_aten(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace == "aten"


def is_attention(target: Any) -> bool:
    """Forward or backward, by any of torch's kernels."""
    return name_of(target).startswith("_scaled_dot_product")


def is_backward(target: Any) -> bool:
    return name_of(target).endswith("backward")


@cache
def is_pointwise(target: Any) -> bool:
    is_activation = is_aten(target) and name_of(target).rstrip("_").removesuffix("_backward") in _ACTIVATIONS
    return is_activation or has_tag(target, torch.Tag.pointwise)


@cache
def argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in schema_of(op).arguments)


def named_arguments(op: OpOverload, args: Sequence, kwargs: Mapping) -> dict[str, Any]:
    return {**dict(zip(argument_names(op), args)), **kwargs}


@cache
def _declared_writes(op: OpOverload) -> tuple[str, ...]:
    return tuple(arg.name for arg in schema_of(op).arguments if arg.alias_info and arg.alias_info.is_write)


def written_arguments(op: Any, args: Sequence, kwargs: Mapping) -> list[Any]:
    """The arguments whose data the call changes."""
    if not isinstance(op, OpOverload) or has_tag(op, torch.Tag.inplace_view):
        return []
    names = _declared_writes(op)
    named = named_arguments(op, args, kwargs) if names or op in _STATISTICS_WRITERS else {}
    if op in _STATISTICS_WRITERS and named.get("training", True):
        names = ("running_mean", "running_var")
    found = (named.get(name) for name in names)
    return [each for arg in found for each in (arg if isinstance(arg, list | tuple) else [arg]) if each is not None]


def is_random(op: Any, args: Sequence, kwargs: Mapping) -> bool:
    if not has_tag(op, torch.Tag.nondeterministic_seeded):
        return False
    # Attention carries the tag whether or not it drops anything.
    return "dropout_p" not in argument_names(op) or named_arguments(op, args, kwargs).get("dropout_p", 0) != 0


def _positional_types(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in schema_of(op).arguments if not argument.is_out]


@cache
def _sibling(op: OpOverload, name: str, with_out: bool) -> OpOverload | None:
    packet = getattr(aten, name, None) if is_aten(op) else None
    for overload in packet.overloads() if packet else ():
        other = getattr(packet, overload)
        outs = sum(argument.is_out for argument in schema_of(other).arguments)
        if outs == with_out and _positional_types(other) == _positional_types(op):
            return other
    return None


def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add` for `add_`."""
    return _sibling(op, name_of(op)[:-1], False) if name_of(op).endswith("_") else None


def in_place(op: OpOverload) -> OpOverload | None:
    """`add_` for `add`."""
    return _sibling(op, name_of(op) + "_", False)


def with_out(op: OpOverload) -> OpOverload | None:
    """`add.out` for `add`. A generated variant does not count: it computes a new tensor and copies it."""
    out = _sibling(op, name_of(op), True)
    return None if has_tag(out, torch.Tag.generated) else out
