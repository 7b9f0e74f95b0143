"""Follow a recipe to a model and its inputs. Every command starts this way:

recipe = given.applied_to(recipe_for(model))
loaded = load(recipe, given.weights)
with loaded.autocast():
    loaded.model(*loaded.args, **loaded.kwargs)
"""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradckpt.errors import GradckptError
from gradckpt.log import log
from gradckpt.nested import Flattened

from .building import build_model, name_model
from .image_input import guess_image_input
from .importing import as_own_script, import_source
from .inputs import has_examples, make_inputs
from .recipe import Recipe
from .user_code import running_user_code
from .weights import load_weights


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    recipe: Recipe  # with the name, inputs and device that were worked out

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.amp)


def load(recipe: Recipe, weights: Path | None = None) -> Loaded:
    asked_device = _parse_device(recipe.device) if recipe.device else None
    weights = weights and weights.absolute()
    # The same command then checks the same numbers.
    torch.manual_seed(0)
    with as_own_script(recipe.model):
        module = import_source(recipe.model)
        name = name_model(recipe.model, module, recipe.constructor_args)
        if name != recipe.model and name.name != "build":
            log.info(f"Found     {name}")
        model = build_model(name, module, recipe.constructor_args)
        if weights:
            load_weights(model, weights)
        device = asked_device or _device_of(model)
        if not asked_device and device.type == "cpu" and torch.cuda.is_available():
            log.info("Assumed   --device cpu; pass --device cuda to use the GPU")
        with running_user_code(f"moving the model to {device}"):
            model.to(device)
            if recipe.channels_last:
                model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        specs = recipe.inputs
        if not specs and not has_examples(module):
            if recipe.generated:
                raise GradckptError(
                    f"{recipe.generated} was made from example_inputs(), which {name.source} does not have",
                    hint="give the MODEL that it was made from, or compile again",
                )
            specs = (guess_image_input(model),)
            log.info(f"Assumed   --input {specs[0]}; pass the shape you use if it differs")
        inputs = Flattened(make_inputs(specs, module, model))
    with running_user_code(f"moving the inputs to {device}"):
        args, kwargs = inputs.rebuild(_place(tensor, device, recipe.channels_last) for tensor in inputs.tensors)
    return Loaded(model, args, kwargs, device, replace(recipe, model=name, inputs=specs, device=str(device)))


def _parse_device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if text.lower() not in available:
        raise GradckptError(f"there is no device {text!r} here", hint=f"use --device {' or '.join(available)}")
    return torch.device(text.lower())


def _device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), torch.device("cpu"))


def _place(tensor: torch.Tensor, device: torch.device, channels_last: bool) -> torch.Tensor:
    layout = torch.channels_last if channels_last and tensor.dim() == 4 else torch.preserve_format
    placed = tensor.to(device, memory_format=layout)
    return tensor if placed is tensor else placed.detach().requires_grad_(tensor.requires_grad)
