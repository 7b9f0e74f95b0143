"""Make the model's inputs, from --input or from the examples in its file."""

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from gradckpt.errors import GradckptError
from gradckpt.nested import Flattened

from .input_spec import InputSpec, check_input_bytes
from .user_code import running_user_code

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

# 0 and 1 are valid tokens, labels and masks for any model.
_DEFAULT_COUNT = 2


def has_examples(module: ModuleType) -> bool:
    return hasattr(module, "example_inputs") or hasattr(module, "example_kwargs")


def make_inputs(specs: tuple[InputSpec, ...], module: ModuleType, model: nn.Module) -> Inputs:
    """`specs` take the place of example_inputs(), and of the entries of example_kwargs() that they name."""
    args, kwargs = ((), {}) if specs else _as_arguments(_example(module, "example_inputs", ()), model)
    with running_user_code("making the inputs"):
        kwargs |= _example(module, "example_kwargs", {})
        args += tuple(random_tensor(spec, model) for spec in specs if not spec.name)
        kwargs |= {spec.name: random_tensor(spec, model) for spec in specs if spec.name}
    check_input_bytes(sum(tensor.numel() * tensor.element_size() for tensor in Flattened((args, kwargs)).tensors))
    signature = inspect.signature(model.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise GradckptError(
            f"the inputs do not fit {type(model).__name__}.forward({', '.join(signature.parameters)}): {error}",
            hint="give one --input for each, in order or as NAME=SHAPE",
        ) from error
    return args, kwargs


def random_tensor(spec: InputSpec, model: nn.Module) -> torch.Tensor:
    of_model = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())
    dtype = getattr(torch, spec.dtype) if spec.dtype else of_model
    if dtype.is_floating_point:
        return torch.randn(spec.shape, dtype=dtype)
    return torch.randint(spec.count or _DEFAULT_COUNT, spec.shape, dtype=dtype)


def _example(module: ModuleType, name: str, default: Any) -> Any:
    example = getattr(module, name, default)
    with running_user_code(f"{name}()"):
        return example() if callable(example) else example


def _as_arguments(example: Any, model: nn.Module) -> Inputs:
    if example is None:
        raise GradckptError("example_inputs() returned None", hint="return a tensor, or a tuple of forward's arguments")
    if type(example) in (tuple, list):
        return tuple(example), {}
    if isinstance(example, Mapping) and example.keys() & inspect.signature(model.forward).parameters.keys():
        return (), dict(example)
    return (example,), {}
