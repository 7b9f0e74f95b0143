"""Random graphs under random budgets. GRADCKPT_GRAPHS sets how many."""

import os
import re

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from random_graphs import RandomModel, programs
from training import assert_trains_like_eager, images, step_memory

import gradckpt
from gradckpt.units import parse_bytes


@settings(
    max_examples=int(os.environ.get("GRADCKPT_GRAPHS", 30)),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    program=programs,
    outputs=st.integers(1, 2),
    share=st.integers(30, 110),
    backward=st.sampled_from(["scheduled", "scheduled", "autograd"]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_bits_and_peak(program, outputs, share, backward, layout):
    def build():
        return RandomModel(program, outputs).to(memory_format=layout)

    def inputs(batch):
        return (images(batch, 16).contiguous(memory_format=layout),), {}

    x = inputs(8)[0]
    budget = step_memory(build(), *x) * share // 100
    try:
        fast = assert_trains_like_eager(build, inputs, (8, 8), budget=budget, backward=backward)
    except gradckpt.GradckptError as refusal:
        # A budget may be out of reach, but then the one that the refusal offers must hold.
        offer = re.search(r"pass a budget of (\S+)", refusal.hint)
        assert offer, refusal
        assert parse_bytes(offer[1]) > budget
        budget = parse_bytes(offer[1])
        fast = assert_trains_like_eager(build, inputs, (8, 8), budget=budget, backward=backward)
    assert step_memory(fast, *x) <= budget
