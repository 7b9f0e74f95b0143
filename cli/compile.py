"""The compile command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gradckpt.errors import GradckptError
from gradckpt.files import check_writable, is_generated_python, write_file
from gradckpt.units import parse_budget, parse_bytes, parse_slowdown

from . import options
from .input_spec import suggesting_integers
from .recipe import recipe_for


@options.taking_model_options
def compile_command(
    given: options.ModelOptions,
    model: options.ModelArgument,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Default: <MODEL's stem>_ckpt.py in this folder.")
    ] = None,
    budget: options.BudgetOption = None,
    slowdown: options.SlowdownOption = None,
    reserve: options.ReserveOption = None,
    backward: options.BackwardOption = "scheduled",
    kernels: options.KernelsOption = "auto",
) -> None:
    """Write a module that trains MODEL in less memory.

    With neither --budget nor --slowdown, it takes the knee of the memory-time curve.

    \b
    Examples:
      gradckpt compile model.py --input 32x3x224x224 --budget 25%
      gradckpt compile model.py:Net --arg num_classes=10 --slowdown 10%
      gradckpt compile timm:resnet50 --device cuda --amp --channels-last

    \b
    Then train as before:
      from model_ckpt import Checkpointed
      model = Checkpointed(model)
    """
    # Catch slips in values and paths now, before the seconds that importing torch takes.
    for parse, typed in [(parse_budget, budget), (parse_slowdown, slowdown), (parse_bytes, reserve)]:
        if typed is not None:
            parse(typed)
    recipe = given.applied_to(recipe_for(model))
    output = output or Path(f"{recipe.model.importable_stem}_ckpt.py")
    check_writable({output: is_generated_python})
    if output.suffix != ".py":
        raise GradckptError(f"Python could not import {output}", hint="give -o a name that ends in .py")

    from gradckpt.compiler import compile_source

    from .loading import load

    loaded = load(recipe, given.weights)
    with loaded.autocast(), suggesting_integers(recipe.inputs):
        compilation = compile_source(
            loaded.model,
            loaded.args,
            loaded.kwargs,
            budget=budget,
            slowdown=slowdown,
            backward=backward,
            kernels=kernels,
            reserve=reserve,
            made_from=loaded.recipe.made_from(output),
        )
    write_file(output, compilation.source, is_generated_python)
    print(f"Wrote     {output}\n\n{compilation.summary}")
