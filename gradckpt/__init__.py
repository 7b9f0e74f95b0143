"""Train a PyTorch model in a fraction of the memory, with the same gradients."""

import importlib
from typing import TYPE_CHECKING, Any

from gradckpt.errors import GradckptError

if TYPE_CHECKING:
    from gradckpt.compiler import compile
    from gradckpt.exporting.api import export
    from gradckpt.profiling.api import profile

__version__ = "0.2.0"
__all__ = ["GradckptError", "compile", "export", "profile"]

# Importing torch takes seconds, which `gradckpt --help` must not pay.
_HOMES = {
    "compile": "gradckpt.compiler",
    "export": "gradckpt.exporting.api",
    "profile": "gradckpt.profiling.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradckpt' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
