"""The fit command."""

from typing import Annotated

from typer import Option

from gradckpt.errors import GradckptError
from gradckpt.profiling.request import OPTIMIZERS
from gradckpt.units import parse_bytes

from . import options
from .input_spec import suggesting_integers
from .profile import RoundsOption
from .recipe import recipe_for


@options.taking_model_options
def fit_command(
    given: options.ModelOptions,
    model: options.ModelArgument,
    memory: Annotated[
        str | None, Option("--memory", metavar="SIZE", help="The device's memory, such as 24GiB. Default: this one's.")
    ] = None,
    optimizer: Annotated[
        str, Option("--optimizer", metavar="|".join(OPTIMIZERS), help="Whose state to count. sgd has momentum.")
    ] = "adam",
    run: Annotated[
        bool | None,
        Option("--run/--no-run", show_default=False, help="Run a large answer. Default: unless its steps are slow."),
    ] = None,
    rounds: RoundsOption = None,
    slowdown: options.SlowdownOption = None,
    reserve: options.ReserveOption = None,
    backward: options.BackwardOption = "scheduled",
    kernels: options.KernelsOption = "auto",
) -> None:
    """Find the largest batch that trains in a given memory.

    It counts weights, gradients, optimizer state, the batch and the step, for eager and for the
    leanest plan. The batch is the inputs' first dimension.

    \b
    Examples:
      gradckpt fit model.py --memory 24GiB
      gradckpt fit model.py --device cuda --amp --optimizer sgd --slowdown 10%
    """
    memory_bytes = None if memory is None else parse_bytes(memory)
    optimizer = optimizer.lower().replace("adamw", "adam")
    if optimizer not in OPTIMIZERS:
        raise GradckptError(f"the optimizer cannot be {optimizer!r}", hint=f"choose {' or '.join(OPTIMIZERS)}")
    recipe = given.applied_to(recipe_for(model))

    from gradckpt.options import Options
    from gradckpt.profiling.fit import fit

    from .loading import load

    goal = Options.parse("min" if slowdown is None else None, slowdown, backward, kernels, reserve)
    loaded = load(recipe, given.weights)
    with loaded.autocast(), suggesting_integers(recipe.inputs):
        found = fit(
            loaded.model,
            loaded.args,
            loaded.kwargs,
            goal,
            memory=memory_bytes,
            optimizer=optimizer,
            run=run,
            rounds=rounds,
        )
    print(found)
    if found.answers[-1].batch:
        goal_option = "--budget min" if slowdown is None else f"--slowdown {slowdown}"
        print(f"\nFor that plan, compile with {goal_option} and a batch of {found.answers[-1].batch}.")
