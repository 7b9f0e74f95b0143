"""The drop-in module that a generated file subclasses."""

import copy
import functools
import inspect
import linecache
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import torch

from gradckpt import torch_private
from gradckpt.errors import GradckptError
from gradckpt.runtime.variants import Variants

FORMAT = 2

_originals_only = ContextVar("originals_only", default=False)


@contextmanager
def running_originals() -> Iterator[None]:
    """Has compiled modules run their original's forward, so that a model which holds some can be traced."""
    token = _originals_only.set(True)
    try:
        yield
    finally:
        _originals_only.reset(token)


class _Forward:
    """`forward`, with the original's signature: trainers read it to decide which columns of a batch to pass."""

    def __get__(self, module: Any, cls: type | None = None) -> Callable:
        return CheckpointedModule._forward if module is None else types.MethodType(module._gradckpt_forward, module)


def _forward_like(original: Callable) -> Callable:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    signature = inspect.signature(original)
    receiver = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward).update(__signature__=signature.replace(parameters=[receiver, *signature.parameters.values()]))
    return forward


class CheckpointedModule(torch.nn.Module):
    """Shares the original's parameters, buffers, children, hooks and attributes, and replaces only its forward."""

    record: ClassVar[dict[str, Any]]  # what the file was made for, and its plan
    _gradckpt_original: torch.nn.Module
    _gradckpt_variants: Variants

    def __init_subclass__(cls, format: int = FORMAT, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if format > FORMAT:
            raise GradckptError(
                f"this file has format {format}, and this gradckpt reads formats up to {FORMAT}",
                hint="upgrade gradckpt, or compile the model again",
            )

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise GradckptError(
                f"Checkpointed needs the model, and was given a {type(model).__name__}",
                hint="write Checkpointed(build())",
            )
        model = original_of(model)
        tables = {name: vars(model)[name] for name in torch_private.MODULE_TABLES}
        vars(self).update({name: table for name, table in tables.items() if isinstance(table, dict | set)})
        vars(self).update(_gradckpt_original=model, _gradckpt_variants=Variants(model, self.record))
        vars(self).update(_gradckpt_forward=_forward_like(model.forward))

    forward: Any = _Forward()

    def forward_(self, input_vars: list[Any]) -> Any:
        raise NotImplementedError

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or torch_private.is_exporting() or torch.jit.is_tracing():
            return self._gradckpt_original.forward(*args, **kwargs)
        return self._run_compiled(args, kwargs)

    @torch.compiler.disable
    def _run_compiled(self, args: tuple, kwargs: dict) -> Any:
        if _originals_only.get() or torch_private.is_transformed():
            return self._gradckpt_original.forward(*args, **kwargs)
        return self._gradckpt_variants.run(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if "_gradckpt_original" not in vars(self):
            raise AttributeError(name)
        return getattr(self._gradckpt_original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # What wraps or patches this module's own methods belongs to it, and everything else to the model.
        is_own_method = isinstance(value, types.MethodType) and value.__self__ is self
        if (
            is_own_method
            or name in torch_private.WRAPPER_ATTRIBUTES
            or (name.startswith(("forward_", "jojo_")) and hasattr(type(self), name))
        ):
            object.__setattr__(self, name, value)
        else:
            setattr(self._gradckpt_original, name, value)
            if name in torch_private.MODULE_TABLES and name in vars(self):
                vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._gradckpt_original, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self._gradckpt_original)})

    def __getitem__(self, key: Any) -> Any:
        return self._gradckpt_original[key]  # type: ignore[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._gradckpt_original[key] = value  # type: ignore[operator]

    def _replicate_for_data_parallel(self) -> Any:
        raise GradckptError("nn.DataParallel cannot copy a compiled module", hint="use DistributedDataParallel")

    def __len__(self) -> int:
        return len(self._gradckpt_original)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._gradckpt_original)

    def __repr__(self) -> str:
        return f"Checkpointed({self._gradckpt_original!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """A pickle holds the generated text, so it opens where the generated file is not importable."""
        return _restore, (source_of(type(self)), self._gradckpt_original)

    def __deepcopy__(self, memo: dict) -> Self:
        return type(self)(copy.deepcopy(self._gradckpt_original, memo))


def _delegate(name: str) -> Callable:
    def method(self: CheckpointedModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._gradckpt_original, name)(*args, **kwargs)
        return self if result is self._gradckpt_original else result

    return functools.wraps(getattr(torch.nn.Module, name))(method)


# The original may override these, and keeps its mode and its state's version in itself.
for _name in torch_private.OVERRIDABLE_MODULE_METHODS:
    setattr(CheckpointedModule, _name, _delegate(_name))


def original_of(module: torch.nn.Module) -> torch.nn.Module:
    return module._gradckpt_original if isinstance(module, CheckpointedModule) else module


def source_of(cls: type[CheckpointedModule]) -> str:
    namespace = cls.forward_.__globals__
    return namespace.get("__source__") or "".join(linecache.getlines(cls.forward_.__code__.co_filename, namespace))


def execute(source: str, file: str = "<generated>") -> dict[str, Any]:
    """Runs generated text, and returns its namespace."""
    namespace = {"__name__": "gradckpt_generated", "__source__": source}
    exec(compile(source, file, "exec"), namespace)
    return namespace


def load_source(source: str, file: str = "<generated>") -> type[CheckpointedModule]:
    return execute(source, file)["Checkpointed"]


def _restore(source: str, original: torch.nn.Module) -> CheckpointedModule:
    return load_source(source)(original)
