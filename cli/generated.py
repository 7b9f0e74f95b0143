"""The model that profile and explain study: a generated file's own module, where MODEL is such a file."""

from pathlib import Path
from typing import TYPE_CHECKING

from .user_code import running_user_code

if TYPE_CHECKING:
    from torch import nn

    from .loading import Loaded


def load_generated(generated: Path) -> type:
    from gradckpt.runtime import load_source

    with running_user_code(f"loading {generated}", hint="compile it again"):
        return load_source(generated.read_text(encoding="utf-8-sig"), str(generated))


def as_named(loaded: "Loaded") -> "nn.Module":
    generated = loaded.recipe.generated
    return load_generated(generated)(loaded.model) if generated else loaded.model
