"""Puts the methods, the kernels and the record of a plan into one file."""

import pprint
import re
from collections.abc import Sequence
from typing import Any

from gradckpt import runtime
from gradckpt.emit import spelling


def emit_module(
    docstring: Sequence[str],
    methods: Sequence[list[str]],
    kernels: Sequence[str],
    made_from: dict,
    record: dict[str, Any],
) -> str:
    body = "\n\n".join("\n".join(spelling.indented(method)) for method in methods)
    code = "\n\n\n".join([f"class Checkpointed(CheckpointedModule, format=FORMAT):\n{body}", *kernels])
    called = set(re.findall(r"(?<![.\w])(\w+)\(", code)) | {"CheckpointedModule"}
    imports = spelling.wrapped("from gradckpt.runtime import (", (n for n in runtime.__all__ if n in called), ")", 0)
    sections = [
        '"""' + "\n".join(map(spelling.plain_text, docstring)) + '\n"""',
        "import torch",
        imports[0].replace("(", "").replace(")", "") if len(imports) == 1 else "\n".join(imports),
        f"FORMAT = {runtime.FORMAT}\nMADE_FROM = {_pretty(made_from)}",
        "aten = torch.ops.aten\n",
        f"{code}\n",
        "# The setting that this text holds for, and the plan, which is reused at other sizes.\n"
        f"Checkpointed.record = {_pretty(record)}",
    ]
    return "\n\n".join(sections) + "\n"


def _pretty(mapping: dict) -> str:
    lines = []
    for key, value in mapping.items():
        text = pprint.pformat(value, width=100, compact=True, sort_dicts=False)
        lines.append(f"    {key!r}: {text},".replace("\n", "\n        "))
    return "\n".join(["{", *lines, "}"]) if lines else "{}"
