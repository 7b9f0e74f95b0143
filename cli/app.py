"""The entry point. Commands import torch inside their bodies, so that help answers at once."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import gradckpt

from .compile import compile_command
from .explain import explain_command
from .export import export_command
from .fit import fit_command
from .profile import profile_command
from .verify import verify_command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("compile")(compile_command)
app.command("verify")(verify_command)
app.command("export")(export_command)
app.command("profile")(profile_command)
app.command("explain")(explain_command)
app.command("fit")(fit_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gradckpt {gradckpt.__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train a PyTorch model in a fraction of the memory, with the same gradients.

    \b
    Examples:
      gradckpt compile model.py --input 32x3x224x224 --budget 25%
      gradckpt compile torchvision.models:resnet50 --device cuda --amp
      gradckpt verify model.py model_ckpt.py
      gradckpt export model_ckpt.py -o net.onnx --weights best.pt
    """


def main(argv: Sequence[str] | None = None) -> None:
    try:
        app(argv, prog_name="gradckpt")
    except gradckpt.GradckptError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
