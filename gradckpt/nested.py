"""Tensors inside arguments and results: in tuples, dicts, dataclasses, distributions or any other object."""

import copy
import enum
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch

SCALARS = (
    *(bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType, enum.Enum, numpy.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# Passed by reference: never searched and never copied.
_OPAQUE = (torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def slots_of(value: Any) -> list[str]:
    members = (
        (name, member) for cls in type(value).__mro__ if "__slots__" in vars(cls) for name, member in vars(cls).items()
    )
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keyed parts of `value`, or None if it has no insides that we can see."""
    if isinstance(value, _OPAQUE):
        return None
    items: Iterable | None = None
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple | deque | set | frozenset):
        items = enumerate(value)
    slots = slots_of(value)
    if items is None and not slots and not hasattr(value, "__dict__"):
        return None
    attributes = [(name, getattr(value, name)) for name in slots if hasattr(value, name)]
    return [*(items or ()), *getattr(value, "__dict__", {}).items(), *attributes]


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity cannot be reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class Flattened:
    """The distinct tensors in a value, and a `structure` that is equal where everything else is."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.tensors: list[torch.Tensor] = []
        self.shared: dict[int, Any] = {}
        self.types: set[type] = set()
        self._seen: dict[int, int] = {}
        self.structure = self._describe(value)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, SCALARS):
            return type(value), repr(value)
        if id(value) in self._seen:
            return self._seen[id(value)]
        if not isinstance(value, tuple):
            self._seen[id(value)] = len(self._seen)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return torch.Tensor
        if isinstance(value, numpy.ndarray):
            return value.shape, value.dtype, value.tobytes()
        children = [(0, value.start), (1, value.stop), (2, value.step)] if type(value) is slice else _children(value)
        if children is None:
            self.shared[id(value)] = value
            is_method = isinstance(value, types.MethodType)  # a new object each time that it is looked up
            return (_Identity(value.__func__), _Identity(value.__self__)) if is_method else _Identity(value)
        self.types.add(type(value))
        return type(value), *[(key, self._describe(child)) for key, child in children]

    def rebuild(self, tensors: Iterable[torch.Tensor]) -> Any:
        """A copy of the value with other tensors in the same places."""
        return copy.deepcopy(self.value, self.shared | {id(old): new for old, new in zip(self.tensors, tensors)})


def name_tensors(values: Mapping[str, Any]) -> dict[int, str]:
    """A name for each tensor in `values`, by id."""
    names: dict[int, str] = {}
    for name, value in values.items():
        tensors = Flattened(value).tensors
        for index, tensor in enumerate(tensors):
            names.setdefault(id(tensor), name if len(tensors) == 1 else f"{name}.{index}")
    return names
