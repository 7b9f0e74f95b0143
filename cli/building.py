"""Build the model that MODEL names."""

import difflib
import inspect
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

from torch import nn

from gradckpt.errors import GradckptError

from .discovery import candidate_names
from .model_name import ModelName
from .user_code import running_user_code


def name_model(model: ModelName, module: ModuleType, args: dict[str, Any]) -> ModelName:
    """`model` with its name filled in, where the user gave only a file."""
    if model.name:
        return model
    choices = [replace(model, name=name) for name in candidate_names(module, args)]
    if not choices:
        or_build = ", or add a function build() that returns it" if model.file else ""
        raise GradckptError(f"found no model in {model}", hint=f"name it, as in {model}:NAME{or_build}")
    if len(choices) > 1:
        raise GradckptError(
            f"{model} has {len(choices)} candidates for the model",
            detail="\n".join(map(str, choices)),
            hint=f"name one, such as {shlex.quote(str(choices[-1]))}",
        )
    return choices[0]


def build_model(model: ModelName, module: ModuleType, args: dict[str, Any]) -> nn.Module:
    found = _look_up(model, module)
    if isinstance(found, nn.Module) and args:
        raise GradckptError(f"{model} is already built, so it takes no --arg", hint="name its class, or drop --arg")
    if callable(found) and not isinstance(found, nn.Module):
        with running_user_code(f"building {model}"):
            _check_arguments(model, found, args)
            found = found(**args)
    if not isinstance(found, nn.Module):
        raise GradckptError(
            f"{model} gives an object of type {type(found).__name__}, not a torch.nn.Module",
            hint="name the model, its class, or a function that returns one",
        )
    # from_pretrained leaves a model wholly in eval mode; a mix of modes is the author's choice.
    if not any(part.training for part in found.modules()):
        found.train()
    return found.module if isinstance(found, nn.DataParallel) else found


def _look_up(model: ModelName, module: ModuleType) -> object:
    is_timm = model.source == "timm"
    if is_timm and module.is_model(model.name):
        return partial(module.create_model, model.name)
    try:
        return attrgetter(model.name)(module)
    except AttributeError:
        names = module.list_models() if is_timm else dir(module)
        near = difflib.get_close_matches(model.name, names) or candidate_names(module, {})
        hint = f"did you mean {' or '.join(near)}?" if near else "check the name after the colon"
        raise GradckptError(f"{model.source} has nothing named {model.name!r}", hint=hint) from None


def _check_arguments(model: ModelName, constructor: Callable[..., object], args: dict[str, Any]) -> None:
    signature = inspect.signature(constructor)
    try:
        signature.bind_partial(**args)
        signature.bind(**args)
    except TypeError as error:
        raise GradckptError(
            f"cannot build {model}: {error}",
            detail=f"It takes: {', '.join(signature.parameters) or 'no arguments'}",
            hint="give each constructor argument as --arg NAME=VALUE",
        ) from error
