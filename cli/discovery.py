"""Find the model in a file that does not name it."""

import ast
import inspect
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import networkx as nx
from torch import nn

_FACTORY_NAME = re.compile(r"(build|create|get|make)_?(model|net|network)", re.IGNORECASE)


def candidate_names(module: ModuleType, args: dict[str, Any]) -> list[str]:
    """The names in `module` that could be its model: `build`, else instances, else top classes or their factories."""
    values = vars(module)
    if callable(values.get("build")):
        return ["build"]
    file = Path(values.get("__file__") or "")
    tree = ast.parse(file.read_bytes() if file.suffix.lower() == ".py" else "")
    classes = {
        name: value
        for name, value in values.items()
        if _is_module_class(value) and value.__module__ == module.__name__ and name == value.__name__
    }
    mentions = _mentions(tree, values, classes)
    parts = {part for name in classes for part in nx.descendants(mentions, name)}
    tops = [name for name in classes if name not in parts and not name.endswith(("Loss", "Criterion"))]
    instances = [name for name in _outermost_instances(values) if name not in parts]
    if instances and not args:
        # An instance made only of other files' classes may be a teacher or a backbone, beside the real model.
        is_home_made = any(type(part) in classes.values() for name in instances for part in values[name].modules())
        return instances if is_home_made else instances + tops
    if len(tops) == 1 and _accepts(classes[tops[0]], args):
        return tops
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name not in parts]
    factories = [node.name for node in functions if _is_factory(node, values)]
    made = {part for name in factories for part in nx.descendants(mentions, name)}
    return [name for name in [*factories, *tops] if name not in made] or instances


def _mentions(tree: ast.Module, values: dict[str, Any], classes: dict[str, type]) -> nx.DiGraph:
    """An edge from each top-level name to the names that its definition uses."""
    graph = nx.DiGraph()
    graph.add_nodes_from(classes)
    for statement in tree.body:
        match statement:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                pass
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                pass
            case _:
                continue
        used: set[str] = set()
        local: set[str] = set()
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                (used if isinstance(node.ctx, ast.Load) else local).add(node.id)
            elif isinstance(node, ast.arg):
                local.add(node.arg)
        # A whole model is still a candidate when a variant of it is derived.
        bases = classes[name].__bases__ if name in classes else ()
        whole_bases = {base.__name__ for base in bases if {"__init__", "forward"} <= vars(base).keys()}
        graph.add_node(name)
        graph.add_edges_from((name, other) for other in used - local - whole_bases if other in values)
    return graph


def _outermost_instances(values: dict[str, Any]) -> list[str]:
    # Losses and transforms are modules too, but have no parameters.
    names = {value: name for name, value in values.items() if isinstance(value, nn.Module) and [*value.parameters()]}
    inner = {part for instance in names for part in instance.modules() if part is not instance}
    return [name for instance, name in names.items() if instance not in inner]


def _is_factory(node: ast.FunctionDef, values: dict[str, Any]) -> bool:
    if node.name.startswith("_"):
        return False
    returned = [
        step.value.func for step in node.body if isinstance(step, ast.Return) and isinstance(step.value, ast.Call)
    ]
    return bool(_FACTORY_NAME.fullmatch(node.name)) or any(
        _is_module_class(_value_of(expression, values)) for expression in [node.returns, *returned]
    )


def _value_of(expression: ast.expr | None, values: dict[str, Any]) -> object:
    if isinstance(expression, ast.Attribute):
        return getattr(_value_of(expression.value, values), expression.attr, None)
    return values.get(expression.id) if isinstance(expression, ast.Name) else None


def _is_module_class(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, nn.Module)


def _accepts(constructor: type, args: dict[str, Any]) -> bool:
    try:
        inspect.signature(constructor).bind(**args)
    except TypeError:
        return False
    return True
