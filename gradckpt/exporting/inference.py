"""The user's model as both formats want it: in eval mode, float32, on the CPU, from named tensors to named tensors."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradckpt.errors import GradckptError
from gradckpt.nested import Flattened
from gradckpt.runtime import original_of


class Inference(nn.Module):
    """Calls `model` on a flat list of tensors, put where the example had its own, and flattens the result."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.title = type(model).__name__
        self._arguments = (args, dict(kwargs))
        named = [*zip(_positional_names(model, len(args)), args), *kwargs.items()]
        found = [pair for name, argument in named for pair in _tensors_in(argument, name)]
        self.input_names = _distinct_names([name for name, _ in found])
        self.example = [_portable(tensor) for _, tensor in found]
        leading = [len(tensor) if tensor.ndim else None for tensor in self.example]
        self.example_batch = next((size for size in leading if size is not None), 0)
        if not self.example_batch:
            raise GradckptError(
                "the example input holds no batch of samples",
                hint="pass the model's arguments as a tuple, such as (torch.randn(1, 3, 224, 224),)",
            )
        self.is_batched = [size == self.example_batch for size in leading]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # A tensor of its own for each output, also for one that repeats another or an input.
        return tuple(output.detach() for output in self.named_outputs(inputs).values())

    def named_outputs(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        args, kwargs = _with_tensors(self._arguments, iter(inputs))
        result = self.model(*args, **kwargs)
        found = _tensors_in(result, "")
        names = [f"output_{name}" if name[:1].isdigit() else name for name, _ in found]
        return dict(zip(_distinct_names(names, taken=self.input_names), (tensor for _, tensor in found)))

    def inputs_at(self, batch: int) -> list[Tensor]:
        """A copy of the example, with its samples repeated or cut to `batch`."""
        rows = torch.arange(batch) % self.example_batch
        return [tensor[rows] if batched else tensor.clone() for tensor, batched in zip(self.example, self.is_batched)]

    def inputs_to_trace(self) -> tuple[Tensor, ...]:
        # Tracers take an axis of length one for a constant.
        return tuple(self.inputs_at(max(self.example_batch, 2)))


def path_in_model(path: str) -> str:
    """The path of a module or weight of an `Inference`, as the user's model spells it."""
    return re.sub(r"^model(\.|$)", "", path)


@contextmanager
def set_up_for_inference(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode with float32 weights on the CPU, and afterwards put everything back."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.no_grad())
        undo.enter_context(torch.autocast("cpu", enabled=False))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.callback(_restore_modes, {module: module.training for module in model.modules()})
        model.eval()
        # Swap tensors rather than move them: `Module.to` would cut DDP's hooks from the parameters.
        stand_ins: dict[Tensor, Tensor] = {}
        for module in map(original_of, model.modules()):
            attributes = [(name, value) for name, value in vars(module).items() if isinstance(value, Tensor)]
            parameters = module.named_parameters(recurse=False, remove_duplicate=False)
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            for name, tensor in [*parameters, *buffers, *attributes]:
                if tensor not in stand_ins:
                    stand_ins[tensor] = _stand_in(tensor)
                undo.callback(setattr, module, name, tensor)
                setattr(module, name, stand_ins[tensor])
        yield


def _restore_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
        module.training = training


def _stand_in(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(_portable(tensor), requires_grad=False)
    # Some models update buffers in eval mode too.
    return _portable(tensor).clone()


def _portable(tensor: Tensor) -> Tensor:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise GradckptError(
            "cannot export tensors that hold no values (on the meta device, or in a lazy module)",
            hint="load the trained weights first, and pass a real example input",
        )
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype).contiguous()


def _positional_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names + ["input"] * (count - len(names))


def _distinct_names(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """`names`, with a number added to each that repeats an earlier one or one in `taken`."""
    used = set(taken)
    return [claim_name(name or "output", used) for name in names]


def claim_name(wanted: str, used: set[str]) -> str:
    """Add to `used`, and return, the first of `wanted`, `wanted_2`, `wanted_3`, ... that is free."""
    name, count = wanted, 1
    while name in used:
        count += 1
        name = f"{wanted}_{count}"
    used.add(name)
    return name


def _tensors_in(value: Any, name: str) -> list[tuple[str, Tensor]]:
    """The tensors in `value`, each named by its path from `name`. One that fills two places is listed twice."""
    if fields := _fields_of(value):
        paths = {key: f"{name}_{key}" if name else str(key) for key in fields}
        return [pair for key, item in fields.items() for pair in _tensors_in(item, paths[key])]
    return [(name, tensor) for tensor in Flattened(value).tensors]


def _fields_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    flattened = Flattened(value)
    if not flattened.tensors:
        return value
    fields = {key: _with_tensors(item, tensors) for key, item in _fields_of(value).items()}
    if not fields:
        return flattened.rebuild([next(tensors) for _ in flattened.tensors])
    if isinstance(value, Mapping):
        return type(value)(fields)  # type: ignore[call-arg]
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(fields.values())
    return dataclasses.replace(value, **fields)
