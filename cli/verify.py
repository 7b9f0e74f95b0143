"""The verify command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options
from .generated import load_generated
from .recipe import Recipe, recipe_for, recorded_recipe


@options.taking_model_options
def verify_command(
    given: options.ModelOptions,
    model: options.ModelArgument,
    generated: Annotated[Path, Argument(metavar="GENERATED", help="The file that compile wrote.")],
) -> None:
    """Check that GENERATED trains as MODEL does.

    It always checks the setting that the file was made for. If the options name another shape or
    setting, it then checks that one too.

    \b
    Examples:
      gradckpt verify model.py model_ckpt.py
      gradckpt verify model.py model_ckpt.py --input 7x3x224x224 --weights best.pt
    """
    made_for = recorded_recipe(generated, recipe_for(model).model).with_options(args=given.args)
    asked = replace(given, args=None).applied_to(made_for)
    if not made_for.generated:
        # Text saved from the Python API records no options, so those given must be its setting.
        made_for = asked

    checkpointed = load_generated(generated)
    _verify(checkpointed, made_for, given.weights, respecialise=False)
    if asked != made_for:
        _verify(checkpointed, asked, given.weights, respecialise=True)


def _verify(checkpointed: type, recipe: Recipe, weights: Path | None, *, respecialise: bool) -> None:
    from gradckpt.verify import verify_file

    from .loading import load

    loaded = load(recipe, weights)
    with loaded.autocast():
        verdict = verify_file(checkpointed, loaded.model, loaded.args, loaded.kwargs, respecialise=respecialise)
    print(f"Verified  {loaded.recipe.model} {'with the options given' if respecialise else 'as compiled'}: {verdict}")
