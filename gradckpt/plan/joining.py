"""Joins the two halves of a convolution's backward again, where the plan's peak allows.

One call spares the library a second set-up and a second copy of its arguments, which small steps notice.
"""

from torch.fx import Node

from gradckpt.plan.recipes import Recipe
from gradckpt.plan.schedule import Plan


def with_halves_joined(plan: Plan) -> tuple[Plan, set[int]]:
    """The plan with each later half moved up to the earlier, and the steps that are one call with the next."""
    memory, peak = plan.memory, plan.peak
    partners: dict[int, int] = {}
    for part in plan.parts[plan.problem.segments :]:
        plain = {index: plan.steps[index] for index in part[:-1] if not plan.steps[index].is_kernel}
        made_at: dict[tuple[Node, ...], int] = {step.outputs: index for index, step in plain.items()}
        for index, step in plain.items():
            other_half, workspace = step.members[0].meta.get("joined", (None, 0))
            if (other := made_at.pop((other_half,), None)) is None:
                continue
            first, second = sorted([index, other])
            added = sum(map(plan.problem.size, plan.steps[second].outputs))
            in_the_call = memory[first] - plan.steps[first].workspace + workspace
            most = max([in_the_call, *memory[first + 1 : second]]) + added
            if most <= peak and _can_run_before(plan.steps[second], plan.steps[first + 1 : second]):
                memory[first] = in_the_call
                memory[first:second] += added
                partners[first] = second
    moved = set(partners.values())
    steps: list[Recipe] = []
    joined = set()
    for index, step in enumerate(plan.steps):
        if index in partners:
            joined.add(len(steps))
            steps += [step, plan.steps[partners[index]]]
        elif index not in moved:
            steps.append(step)
    return Plan(plan.problem, steps), joined


def _can_run_before(step: Recipe, others: list[Recipe]) -> bool:
    made = {value for other in others for value in other.outputs}
    read = {value for other in others for value in other.inputs}
    return made.isdisjoint([*step.inputs, *step.outputs]) and read.isdisjoint(step.outputs)
