"""The MODEL argument: a file or a module, and perhaps a name inside it."""

import os
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from gradckpt.errors import GradckptError

FORMS_HINT = "MODEL is model.py, model.py:Name, package.module:name or timm:name"


@dataclass(frozen=True)
class ModelName:
    source: str
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> "ModelName":
        if _is_python_file(text):
            return cls(os.path.expanduser(text))
        source, name = text.rsplit(":", 1) if ":" in text else (text, "")
        if _is_python_file(source):
            return cls(os.path.expanduser(source), name)
        if text.startswith("timm/"):
            return cls("timm", text.removeprefix("timm/"))
        if os.path.isfile(text):
            raise GradckptError(f"{text} is not a .py file", hint=f"{FORMS_HINT}; weights go in --weights")
        if not all(part.isidentifier() for part in source.split(".")):
            raise GradckptError(f"cannot read {text!r} as a model", hint=FORMS_HINT)
        return cls(source, name)

    def __str__(self) -> str:
        return f"{self.source}:{self.name}" if self.name else self.source

    @property
    def file(self) -> Path | None:
        return Path(self.source) if _is_python_file(self.source) else None

    @property
    def importable_stem(self) -> str:
        stem = self.file.stem if self.file else self.name or self.source
        # An import statement looks for the NFKC form of the name it is given.
        letters = re.sub(r"\W", "_", unicodedata.normalize("NFKC", stem))
        return letters if letters.isidentifier() else f"model_{letters}"

    def seen_from(self, folder: Path) -> "ModelName":
        """This model, with its path made relative to `folder`."""
        if not self.file:
            return self
        return replace(self, source=Path(os.path.relpath(self.file.resolve(), folder)).as_posix())

    def found_in(self, folder: Path) -> "ModelName":
        """The inverse of `seen_from`."""
        return replace(self, source=os.path.normpath(folder / self.file)) if self.file else self


def _is_python_file(text: str) -> bool:
    return text.lower().endswith(".py")
