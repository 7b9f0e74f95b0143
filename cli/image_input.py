"""Work out an input for an image model that comes with no example."""

import copy

import torch
from torch import nn

from gradckpt.errors import GradckptError

from .input_spec import InputSpec
from .inputs import random_tensor

_BATCH = 32
_TRIAL_BATCH = 2  # the least that batch norm trains on
_USUAL_SIDES = [224, 32, 28, 299, 256, 64, 96, 128, 384, 512]


def guess_image_input(model: nn.Module) -> InputSpec:
    """A batch of the first image size that `model` runs on: the one it declares, then the usual ones."""
    stem = next((part for part in model.modules() if isinstance(part, nn.Conv2d)), None)
    failures = []
    if stem is not None:
        for size in [*_declared_sizes(model), *((side, side) for side in _USUAL_SIDES)]:
            image = (stem.in_channels or 3, *size)
            try:
                if _keeps_the_batch(model, InputSpec((_TRIAL_BATCH, *image)), stem.weight.device):
                    return InputSpec((_BATCH, *image))
            except Exception as error:
                failures.append(f"With images of {InputSpec(image)} it raised {type(error).__name__}: {error}")
    raise GradckptError(
        f"cannot work out an input for {type(model).__name__}",
        detail="".join(failures[:1]),
        hint="pass its shape, such as --input 32x3x224x224 or --input 8x128:int64, or add example_inputs() to its file",
    )


def _declared_sizes(model: nn.Module) -> list[tuple[int, ...]]:
    declared = [
        getattr(getattr(model, "patch_embed", None), "img_size", None),  # timm, also when built for another size
        getattr(model, "pretrained_cfg", {}).get("input_size"),  # timm
        getattr(getattr(model, "config", model), "image_size", None),  # transformers, torchvision
    ]
    return [(size, size) if isinstance(size, int) else tuple(size[-2:]) for size in declared if size]


def _keeps_the_batch(model: nn.Module, spec: InputSpec, device: torch.device) -> bool:
    # A copy runs, because forward may update statistics and caches.
    with torch.no_grad():
        output = copy.deepcopy(model)(random_tensor(spec, model).to(device))
    # `x.view(-1, 320)` runs on some wrong sizes too, and spills them into the batch.
    return not isinstance(output, torch.Tensor) or output.dim() == 0 or len(output) == _TRIAL_BATCH
