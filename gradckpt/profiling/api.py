"""`gradckpt.profile`: what a plan saves, what it costs, and how checkpointing by hand compares."""

import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import gradckpt
from gradckpt.compiler import call_arguments
from gradckpt.errors import GradckptError, pointing_at
from gradckpt.log import log
from gradckpt.options import Options
from gradckpt.profiling import methods
from gradckpt.profiling.bench import Bench
from gradckpt.profiling.comparison import Comparison
from gradckpt.profiling.peers import peer_method
from gradckpt.profiling.request import DEFAULT_PEERS, KNEE, check_rounds, parse_budgets, parse_peers
from gradckpt.profiling.results import FAILED, GIVEN, Profile
from gradckpt.profiling.subject import UNMEASURED, Subject
from gradckpt.profiling.text import printable
from gradckpt.profiling.timing import noise_warning
from gradckpt.runtime import CheckpointedModule
from gradckpt.units import parse_bytes

# By the time model, so that the rows do not follow the machine's load.
_SLOW_STEP_SECONDS = 3


def profile(
    model: torch.nn.Module,
    args: Sequence | torch.Tensor,
    kwargs: dict[str, Any] | None = None,
    *,
    budgets: int | str | Iterable[int | str] | None = None,
    peers: str | Iterable[str] = DEFAULT_PEERS,
    rounds: int | None = None,
    limit: int | str | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    backward: str = "scheduled",
    kernels: str = "auto",
    reserve: int | str | None = None,
) -> Profile:
    """Measures a training step of `model(*args, **kwargs)`, under the caller's autocast, in several ways.

    The ways are eager, a plan for each of `budgets` (as for `compile`, or "knee"; by default "knee", "min" and,
    unless steps are slow, "50%"), and `peers` ("blocks", "sequential", "compile", "compile:0.3"). An already compiled
    `model` is measured in place of the default budgets. A method whose step memory is predicted to exceed `limit`, or
    the free memory, is not run.

    `loss` takes the model's output. The model, its gradients and the RNG are left as they were.
    """
    args = call_arguments(model, args)
    wanted_budgets = None if budgets is None else parse_budgets(budgets)
    wanted_peers, limit = parse_peers(peers), None if limit is None else parse_bytes(limit)
    options = Options.parse(backward=backward, kernels=kernels, reserve=reserve)
    check_rounds(rounds)

    with pointing_at(model):
        log.info(printable(f"Tracing   {type(model).__name__}, and measuring each op that is not in the cache"))
        subject = Subject(model, args, kwargs, options)
        bench = Bench(subject, loss)
        comparison = Comparison(subject, bench, limit)
        comparison.add("eager", partial(methods.eager, subject))
        if (eager := comparison.runs["eager"]).status == FAILED:
            hint = "check that the model runs on these inputs" + ", and that `loss` returns a scalar" * bool(loss)
            raise GradckptError(f"an eager step raised {eager.note}", hint=hint)
    if isinstance(model, CheckpointedModule):
        comparison.add(GIVEN, partial(methods.generated, subject, GIVEN, model))
    elif wanted_budgets is None:
        is_slow = subject.eager_plan.seconds > _SLOW_STEP_SECONDS
        wanted_budgets = parse_budgets([KNEE, "min"] if is_slow else ["50%", KNEE, "min"])
    for goal in (replace(options, budget=budget) for budget in wanted_budgets or ()):
        name = methods.name_for(goal)
        log.info(f"Planning  {name}")
        comparison.add(name, partial(methods.compiled, subject, name, goal))
    for peer in wanted_peers:
        comparison.add(peer.name, partial(peer_method, subject, peer))
    noise = noise_warning(comparison.time(rounds))

    remarks = [f"{name}: does not apply to this model's structure" for name in comparison.inapplicable]
    remarks += [f"Note: {UNMEASURED}"] * subject.prober.gave_up
    runs = list(comparison.runs.values())
    return Profile(subject.setting, _environment(bench), runs, comparison.breakdowns, noise, remarks)


def _environment(bench: Bench) -> dict[str, Any]:
    device = bench.device
    return {
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "autocast": next((str(dtype).removeprefix("torch.") for dtype in bench.trace.autocast if dtype), None),
        "torch": str(torch.__version__),
        "gradckpt": gradckpt.__version__,
    }
