"""How to make a model and its inputs: as the options say, or as a generated file recorded in MADE_FROM."""

import ast
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gradckpt.errors import GradckptError
from gradckpt.files import is_generated_python

from .input_spec import InputSpec, parse_inputs
from .model_name import FORMS_HINT, ModelName
from .user_code import running_user_code

_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class Recipe:
    model: ModelName
    args: dict[str, str] = field(default_factory=dict)  # as typed
    inputs: tuple[InputSpec, ...] = ()  # none: the model's own examples
    device: str | None = None
    amp: bool = False
    channels_last: bool = False
    generated: Path | None = None  # the file that this recipe was read from

    def with_options(
        self,
        *,
        args: list[str] | None = None,
        inputs: list[str] | None = None,
        device: str | None = None,
        amp: bool | None = None,
        channels_last: bool | None = None,
    ) -> "Recipe":
        """This recipe, changed by the options that were given."""
        return replace(
            self,
            args=self.args | dict(map(_split_arg, args or [])),
            inputs=parse_inputs(inputs) if inputs else self.inputs,
            device=device or self.device,
            amp=self.amp if amp is None else amp,
            channels_last=self.channels_last if channels_last is None else channels_last,
        )

    @property
    def constructor_args(self) -> dict[str, Any]:
        return {name: _parse_value(text) for name, text in self.args.items()}

    def made_from(self, output: Path) -> dict[str, Any]:
        """The record to keep in the generated file `output`."""
        return {
            "model": str(self.model.seen_from(output.resolve().parent)),
            "args": [f"{name}={text}" for name, text in sorted(self.args.items())],
            "inputs": list(map(str, self.inputs)),
            "device": self.device,
            "amp": self.amp,
            "channels_last": self.channels_last,
        }


def recipe_for(model: str) -> Recipe:
    """The recipe that MODEL stands for before any options: a plain one, or the one a generated file recorded."""
    name = ModelName.parse(model)
    if not name.file or not _is_generated(name.file):
        return Recipe(name)
    recipe = recorded_recipe(name.file)
    if recipe.model.file and not recipe.model.file.is_file():
        raise GradckptError(
            f"{name.file} was made from {recipe.model.file}, which is not there",
            hint="give the model's own file as MODEL",
        )
    return recipe


def recorded_recipe(generated: Path, model: ModelName | None = None) -> Recipe:
    """Read MADE_FROM without running the file. `model` takes the place of the MODEL recorded there."""
    if not _is_generated(generated):
        raise GradckptError(f"gradckpt did not generate {generated}", hint="give the file that compile wrote")
    with running_user_code(f"reading {generated}", hint="compile it again"):
        record = _read_made_from(generated)
        recorded = ModelName.parse(record["model"]).found_in(generated.resolve().parent) if "model" in record else None
        if model and recorded and Path(model.source).name == Path(recorded.source).name:
            model = replace(model, name=model.name or recorded.name)
        if not (model := model or recorded):
            raise GradckptError(f"{generated} does not record its model", hint="give the model's own file as MODEL")
        options = {key: record.get(key) for key in ["args", "inputs", "device", "amp", "channels_last"]}
        return Recipe(model, generated=generated if record else None).with_options(**options)


def _read_made_from(generated: Path) -> dict[str, Any]:
    for statement in ast.parse(generated.read_bytes(), generated).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="MADE_FROM")]):
                return ast.literal_eval(statement.value) or {}
    raise GradckptError(f"{generated} has lost its MADE_FROM record", hint="compile it again")


def _is_generated(file: Path) -> bool:
    try:
        return is_generated_python(file)
    except OSError as error:
        raise GradckptError(f"cannot read {file}: {error.strerror}", hint=f"check the path; {FORMS_HINT}") from error


def _split_arg(text: str) -> tuple[str, str]:
    name, equals, value = map(str.strip, text.partition("="))
    name = name.replace("-", "_")
    if not equals or not name.isidentifier():
        raise GradckptError(f"cannot read --arg {text!r}", hint="write NAME=VALUE, such as --arg num_classes=10")
    return name, value


def _parse_value(text: str) -> Any:
    """A Python literal if `text` is one, and otherwise the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        # Without the brackets, "run#2" would be cut short at what Python takes for a comment.
        return ast.literal_eval(f"({text})") if text else text
    except (SyntaxError, TypeError, ValueError):
        return text
