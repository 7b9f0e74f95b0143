"""The verify command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options
from .recipe import Recipe, recipe_for, recorded_recipe
from .user_code import running_user_code


def verify_command(
    model: options.ModelArgument,
    generated: Annotated[Path, Argument(metavar="GENERATED", help="The file that compile wrote.")],
    inputs: options.InputOption = None,
    args: options.ArgOption = None,
    weights: options.WeightsOption = None,
    device: options.DeviceOption = None,
    amp: options.AmpOption = None,
    channels_last: options.ChannelsLastOption = None,
) -> None:
    """Check that GENERATED trains as MODEL does.

    It always checks the setting that the file was made for. If the options name another shape or
    setting, it then checks that one too.

    \b
    Examples:
      gradckpt verify model.py model_ckpt.py
      gradckpt verify model.py model_ckpt.py --input 7x3x224x224 --weights best.pt
    """
    made_for = recorded_recipe(generated, recipe_for(model).model).with_options(args=args)
    asked = made_for.with_options(inputs=inputs, device=device, amp=amp, channels_last=channels_last)
    if not made_for.generated:
        # Text saved from the Python API records no options, so those given must be its setting.
        made_for = asked

    from gradckpt.runtime import load_source

    with running_user_code(f"loading {generated}", hint="compile it again"):
        checkpointed = load_source(generated.read_text(encoding="utf-8-sig"), str(generated))
    _verify(checkpointed, made_for, weights, respecialise=False)
    if asked != made_for:
        _verify(checkpointed, asked, weights, respecialise=True)


def _verify(checkpointed: type, recipe: Recipe, weights: Path | None, *, respecialise: bool) -> None:
    from gradckpt.verify import verify_file

    from .loading import load

    loaded = load(recipe, weights)
    with loaded.autocast():
        verdict = verify_file(checkpointed, loaded.model, loaded.args, loaded.kwargs, respecialise=respecialise)
    print(f"Verified  {loaded.recipe.model} {'with the options given' if respecialise else 'as compiled'}: {verdict}")
