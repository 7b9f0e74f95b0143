"""The arguments and options that several commands share. None stands for "not given"."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .recipe import Recipe

ModelArgument = Annotated[
    str,
    Argument(metavar="MODEL", help="model.py, model.py:Name, package.module:name, timm:name, or a generated file."),
]
ArgOption = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="A constructor argument, such as num_classes=10. Repeat for more."),
]
InputOption = Annotated[
    list[str] | None,
    Option(
        "--input",
        metavar="SHAPE",
        help="An input, batch first: 32x3x224x224, 8x128:int64 or mask=8x128:bool. Repeat for more.",
    ),
]
WeightsOption = Annotated[
    Path | None, Option("--weights", metavar="FILE", help="A torch or safetensors file to load into the model.")
]
DeviceOption = Annotated[
    str | None, Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:1. Default: where the model is built.")
]
AmpOption = Annotated[bool | None, Option("--amp/--no-amp", show_default=False, help="Run under bfloat16 autocast.")]
ChannelsLastOption = Annotated[
    bool | None,
    Option("--channels-last/--no-channels-last", show_default=False, help="Lay out weights and images channels-last."),
]

BudgetOption = Annotated[
    str | None,
    Option("--budget", metavar="SIZE", help="Take the fastest plan within this step memory: 2GiB, 25% or min."),
]
SlowdownOption = Annotated[
    str | None,
    Option("--slowdown", metavar="PERCENT", help="Take the leanest plan within this much time over eager: 10%."),
]
ReserveOption = Annotated[
    str | None,
    Option("--reserve", metavar="SIZE", help="Memory set aside for the loss. Default: 3 times the largest output."),
]
BackwardOption = Annotated[
    str, Option("--backward", metavar="scheduled|autograd", help="Generate the backward pass, or leave it to autograd.")
]
KernelsOption = Annotated[
    str,
    Option("--kernels", metavar="auto|aten|fused", help="aten gives eager's bits; auto is fused on CUDA, else aten."),
]


@dataclass(frozen=True)
class ModelOptions:
    """How to build the model and its inputs."""

    inputs: InputOption = None
    args: ArgOption = None
    weights: WeightsOption = None
    device: DeviceOption = None
    amp: AmpOption = None
    channels_last: ChannelsLastOption = None

    def applied_to(self, recipe: Recipe) -> Recipe:
        return recipe.with_options(**{name: value for name, value in vars(self).items() if name != "weights"})


def taking_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer one option for each field of the command's argument `given`."""
    fields = inspect.signature(ModelOptions).parameters

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        command(given=ModelOptions(**{name: values.pop(name) for name in fields}), **values)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "given"]
    parameters = [*own, *fields.values()]
    vars(with_options).update(__signature__=inspect.Signature(parameters))
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options
