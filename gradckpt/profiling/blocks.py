"""Finds, from a model's structure alone, the parts that a person would checkpoint by hand."""

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.fx import Node

from gradckpt import graph as g
from gradckpt import torch_private
from gradckpt.plan.schedule import Plan

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOST_OF_THE_MODEL = 0.8


def _weight_count(module: nn.Module) -> int:
    """The matrices and filters in `module`, as opposed to biases and scales."""
    return sum(parameter.dim() > 1 for parameter in module.parameters())


def _is_stack(module: nn.Module) -> bool:
    """Whether `module` is a container that repeats a layer with several weights, such as a ResNet's stage."""
    kinds = Counter(type(child) for child in module.children() if _weight_count(child) > 1)
    return isinstance(module, _CONTAINERS) and max(kinds.values(), default=0) > 1


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


class Structure:
    def __init__(self, model: nn.Module, eager: Plan) -> None:
        self.model, self.size = model, eager.problem.size
        self.ops = [op for step in eager.steps for op in step.members if not op.meta["backward"]]
        self.modules = dict(model.named_modules())
        self.ops_in: dict[nn.Module, list[Node]] = {module: [] for module in self.modules.values()}
        for op in self.ops:
            path = op.meta["origin"].module.split(".")
            for holder in {".".join(path[:depth]) for depth in range(len(path) + 1)}:
                self.ops_in[self.modules[holder]].append(op)

    def blocks(self) -> list[nn.Module]:
        """The outermost modules that have parts, leaving out those that mainly hold other blocks."""
        half = _weight_count(self.model) / 2

        def inside(module: nn.Module) -> Iterator[nn.Module]:
            for child in module.children():
                is_never_called = type(child).forward is nn.Module.forward
                if _is_leaf(child) or not self.ops_in[child] or not _weight_count(child):
                    continue
                if is_never_called or _weight_count(child) > half or any(map(_is_stack, child.modules())):
                    yield from inside(child)
                else:
                    yield child

        return list(dict.fromkeys(inside(self.model)))

    def chains(self, blocks: list[nn.Module]) -> list[list[nn.Module]]:
        """Loose layers that only feed each other, from one with weights up to the next: a stem, or a stage of VGG."""
        grouped = itertools.groupby(self.ops, lambda op: self.modules[op.meta["origin"].module])
        calls = [module for module, _ in grouped]
        covered = {part for block in blocks for part in block.modules()}
        covered |= {module for module, count in Counter(calls).items() if count > 1}
        chains: list[list[nn.Module]] = []
        for previous, module in itertools.pairwise([self.model, *calls]):
            if module in covered or not _is_plain_layer(module):
                continue
            if _weight_count(module):
                chains.append([module])
            elif chains and chains[-1][-1] is previous and self._feeds_only(previous, module):
                chains[-1].append(module)
        return [chain for chain in chains if len(chain) > 1]

    def _feeds_only(self, first: nn.Module, second: nn.Module) -> bool:
        made, following = set(self.ops_in[first]), set(self.ops_in[second])
        read = {g.producer(value) for op in following for value in g.inputs(op) if not g.external(value)}
        values = [value for op in made for value in g.results(op)]
        readers = {op for value in values for op in g.readers(value) if not op.meta.get("backward")}
        return bool(read & made) and read <= made | following and readers <= made | following

    def overwrites_its_input(self, module: nn.Module) -> bool:
        """A checkpoint cannot start with such a module, as it needs that input again."""
        own = set(self.ops_in[module])
        written = [g.root(g.argument(op)) for op in own if op.meta.get("was_in_place")]
        written += [g.argument(state) for op in own for state in g.updates(op)]
        return any(g.producer(value) not in own and not _is_state(value) for value in written)

    def main_sequence(self) -> nn.Sequential | None:
        """The outermost nn.Sequential that makes most of the activations."""

        def made(module: nn.Module) -> int:
            return sum(self.size(value) for op in self.ops_in[module] for value in g.results(op))

        enough = _MOST_OF_THE_MODEL * made(self.model)
        sequences = (module for module in self.model.modules() if isinstance(module, nn.Sequential))
        return next((each for each in sequences if len(layers_of(each)) > 1 and made(each) >= enough), None)


def layers_of(module: nn.Module) -> list[nn.Module]:
    """What `module` runs one after another, with nested sequences opened."""
    is_plain = getattr(module.forward, "__func__", None) is nn.Sequential.forward and not _has_hooks(module)
    if not is_plain or not isinstance(module, nn.Sequential):
        return [module]
    return [layer for child in module for layer in layers_of(child)]


def _is_state(value: Node) -> bool:
    owner = g.external(value)
    return owner is not None and owner.meta["source"].kind != "input"


def _is_plain_layer(module: nn.Module) -> bool:
    required = [p for p in inspect.signature(module.forward).parameters.values() if p.default is p.empty]
    return _is_leaf(module) and len(required) == 1 and not _has_hooks(module)


def _has_hooks(module: nn.Module) -> bool:
    return any(vars(module)[table] for table in torch_private.CALL_HOOK_TABLES)
