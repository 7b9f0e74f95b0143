"""What a generated file remembers: the setting that its text holds for, and its plan."""

import base64
import json
import textwrap
import zlib
from dataclasses import dataclass, field
from typing import Any, Self

from torch.fx.node import map_arg

from gradckpt.errors import GradckptError
from gradckpt.measure.cache import digest
from gradckpt.ops import aten
from gradckpt.options import Options
from gradckpt.trace import Trace


def fingerprint(trace: Trace) -> str:
    """Changes with any op, argument or shape of the step, and with the order of the `input_vars`."""
    numbers = {node: index for index, node in enumerate(trace.values)}
    lines = [repr((node.meta["val"], node.meta.get("rebound"))) for node in trace.values]
    for node in trace.graph.nodes:
        if node not in numbers and (node.op != "placeholder" or node.users):
            numbers[node] = len(numbers)
            arguments = map_arg((node.args, node.kwargs), lambda argument: f"%{numbers[argument]}")
            lines.append(repr((_target(node), arguments, node.meta.get("val"), node.meta.get("no_grad"))))
    lines += [str(call.last and numbers[call.last]) for call in trace.function_calls if call.is_differentiable]
    lines += [f"data {number}" for node, number in numbers.items() if "through_data" in node.meta]
    return digest("\n".join([*lines, str(list(trace.seeds)), str(bool(trace.gradient_hook))]))


def outline(trace: Trace) -> str:
    """The ops and how they are wired, without sizes or other numbers: where it is the same, a plan carries over."""
    calls = [node for node in trace.graph.nodes if node.op == "call_function"]
    numbers = {node: index for index, node in enumerate([*trace.values, *trace.seeds.values(), *calls])}
    nodes = [*calls, trace.graph.output_node()]
    wiring = [(_target(node), [numbers[arg] for arg in node.all_input_nodes]) for node in nodes]
    # Plans of version 0.1.0 give an in-place activation's name to the copy of its input, so they must not carry over.
    has_copies = any(node.target is aten.clone.default and node.next.args[:1] == node.args for node in calls)
    return digest(repr(wiring) + "copies" * has_copies)


def _target(node: Any) -> str:
    return getattr(node.target, "__name__", node.op)


@dataclass(frozen=True)
class Record:
    options: Options
    setting: str = "no inputs"
    graph: str = ""  # the fingerprint
    machine: str = ""
    peak: int = 0  # predicted
    eager_peak: int = 0
    outline: str = ""
    plan: dict[str, Any] = field(default_factory=dict)  # the cuts, with the steps or the nesting

    def as_literals(self) -> dict[str, Any]:
        packed = base64.b64encode(zlib.compress(json.dumps(self.plan).encode(), 9)).decode()
        return vars(self) | {"options": self.options.as_literals(), "plan": textwrap.wrap(packed, 96)}

    @classmethod
    def read(cls, literals: dict[str, Any]) -> Self:
        try:
            plan = json.loads(zlib.decompress(base64.b64decode("".join(literals["plan"]))))
            fields: dict[str, Any] = literals | {"options": Options.parse(**literals["options"]), "plan": plan}
            return cls(**fields)
        except (LookupError, TypeError, ValueError, zlib.error) as error:
            raise GradckptError(
                f"the record at the end of the generated file is damaged ({error})", hint="compile the model again"
            ) from error
