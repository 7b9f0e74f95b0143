"""The explain command."""

from typing import Annotated

from typer import Option

from gradckpt.errors import GradckptError

from . import options
from .generated import as_named
from .input_spec import suggesting_integers
from .recipe import recipe_for


@options.taking_model_options
def explain_command(
    given: options.ModelOptions,
    model: options.ModelArgument,
    passes: Annotated[bool, Option("--passes", help="First print the aten graph after each pass.")] = False,
    budget: options.BudgetOption = None,
    slowdown: options.SlowdownOption = None,
    reserve: options.ReserveOption = None,
    backward: options.BackwardOption = "scheduled",
    kernels: options.KernelsOption = "auto",
) -> None:
    """Print the plan for MODEL: what each segment keeps and replays.

    For a generated file, it prints the plan in that file.

    \b
    Examples:
      gradckpt explain model.py --budget 25%
      gradckpt explain model_ckpt.py --passes
    """
    recipe = given.applied_to(recipe_for(model))

    from gradckpt.options import Options
    from gradckpt.profiling.explain import explain

    from .loading import load

    goal = Options.parse(budget, slowdown, backward, kernels, reserve)
    if recipe.generated and goal != Options():
        raise GradckptError(
            f"{recipe.generated} has its plan already", hint=f"to plan with other options, give {recipe.model} as MODEL"
        )
    loaded = load(recipe, given.weights)
    with loaded.autocast(), suggesting_integers(recipe.inputs):
        print(explain(as_named(loaded), loaded.args, loaded.kwargs, goal, passes=passes))
