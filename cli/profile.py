"""The profile command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gradckpt.errors import GradckptError
from gradckpt.files import check_writable, drafts_of
from gradckpt.log import log
from gradckpt.profiling.request import DEFAULT_PEERS, is_profile_html, is_profile_json, parse_budgets, parse_peers
from gradckpt.units import parse_bytes

from . import options
from .generated import as_named
from .input_spec import suggesting_integers
from .recipe import recipe_for

RoundsOption = Annotated[
    int | None,
    Option("--rounds", metavar="N", min=0, help="Timed steps of each method. Default: 3, or more if they are quick."),
]


@options.taking_model_options
def profile_command(
    given: options.ModelOptions,
    model: options.ModelArgument,
    budgets: Annotated[
        list[str] | None,
        Option(
            "--budget",
            metavar="SIZE",
            help="2GiB, 25%, min or knee. Repeat for more. Default: knee, min and, if steps are quick, 50%.",
        ),
    ] = None,
    peers: Annotated[
        list[str] | None,
        Option(
            "--peers",
            metavar="NAME,...",
            help="blocks, sequential, compile, compile:0.3, all or none. Default: blocks,sequential.",
        ),
    ] = None,
    json: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the figures as JSON.")] = None,
    html: Annotated[Path | None, Option("--html", metavar="FILE", help="Write a report that opens offline.")] = None,
    rounds: RoundsOption = None,
    limit: Annotated[
        str | None,
        Option("--limit", metavar="SIZE", help="Run no method that needs more step memory. Default: what is free."),
    ] = None,
    reserve: options.ReserveOption = None,
    backward: options.BackwardOption = "scheduled",
    kernels: options.KernelsOption = "auto",
) -> None:
    """Measure MODEL eager, compiled and checkpointed by hand.

    A generated file is measured in place of the default budgets.

    \b
    Examples:
      gradckpt profile model.py --html report.html
      gradckpt profile model.py --budget 25% --budget min --peers all --json runs.json
      gradckpt profile model_ckpt.py
    """
    parse_budgets(budgets or ())
    parse_peers(peers or ())
    for size in filter(None, [limit, reserve]):
        parse_bytes(size)
    recipe = given.applied_to(recipe_for(model))
    if json and json == html:
        raise GradckptError(f"--json and --html both name {json}", hint="choose another output name")
    targets = {path: is_ours for path, is_ours in [(json, is_profile_json), (html, is_profile_html)] if path}
    check_writable(targets)
    log.info(f"Loading   {model}")

    from gradckpt.profiling.api import profile

    from .loading import load

    loaded = load(recipe, given.weights)
    with loaded.autocast(), suggesting_integers(recipe.inputs):
        found = profile(
            as_named(loaded),
            loaded.args,
            loaded.kwargs,
            budgets=budgets or None,
            peers=peers or DEFAULT_PEERS,
            rounds=rounds,
            limit=limit,
            backward=backward,
            kernels=kernels,
            reserve=reserve,
        )
    # First, so that a full disk does not cost the figures too.
    print(found)
    with drafts_of(targets) as drafts:
        for path, draft in zip(targets, drafts):
            draft.write_bytes((found.to_json() if path == json else found.to_html()).encode())
    for path in targets:
        log.info(f"Wrote     {path}")
