"""`gradckpt explain` tells the truth about the file that `compile` writes."""

import re
from collections import OrderedDict

import torch
from test_cli_support import EXAMPLE, NET, workspace  # noqa: F401
from torch import nn

from gradckpt.options import Options
from gradckpt.profiling.explain import explain
from gradckpt.rewrite import passes_for

# ruff: noqa: F811


def test_the_plan_is_the_one_in_the_generated_file(workspace, searches):
    workspace.write("model.py", NET, EXAMPLE)
    planned = workspace.succeeds("explain", "model.py", "--budget", "60%").out
    workspace.succeeds("compile", "model.py", "--budget", "60%")
    source, searched = (workspace.folder / "model_ckpt.py").read_text(), len(searches)

    assert workspace.succeeds("explain", "model_ckpt.py").out == planned and len(searches) == searched
    replays = re.findall(r"^jojo_\d+ .* replays (\d+) op", planned, re.MULTILINE)
    assert replays == re.findall(r"replays (\d+) op", source) and set(replays) != {"0"}
    kept = re.findall(r"^ {2}(?:keeps)? +(blocks_\w+) +f32\[4,8,16,16\] +32.0 KiB$", planned, re.MULTILINE)
    assert kept and all(f"{name}=" in source for name in kept)
    assert f"Predicted step memory: {re.search(r'Predicted: (.*?) of step', planned)[1]}" in source
    assert "has its plan already" in workspace.refuses("explain", "model_ckpt.py", "--budget", "min")


def test_passes_show_the_graph_as_it_changes(workspace):
    workspace.write("model.py", NET, EXAMPLE)
    command = ["explain", "model.py", "--arg", "depth=1", "--budget", "100%"]
    plain, with_passes = workspace.succeeds(*command).out, workspace.succeeds(*command, "--passes").out
    graphs = dict(re.findall(r"(?s)# ==== After (\w+)(.*?)\n\n", with_passes))

    assert list(graphs) == ["trace", "single_assignment", *(rewrite.__name__ for rewrite in passes_for(False))]
    assert with_passes.endswith(plain) and "====" not in plain
    assert (
        "[True, True, False]" in graphs["trace"] and "[True, True, False]" not in graphs["split_convolution_backward"]
    )
    assert graphs["offer_packed_pool_indices"] == ": no change"


def test_a_budget_out_of_reach_is_refused_as_compile_would(workspace):
    workspace.write("model.py", NET, EXAMPLE)
    assert "no plan found" in workspace.refuses("explain", "model.py", "--arg", "depth=1", "--budget", "1KiB")


def test_names_from_the_model_cannot_steer_the_terminal():
    name = "[red]:smile:\x1b[2J\n"
    model = type(name, (nn.Sequential,), {})(OrderedDict({name: nn.Linear(4, 4), "act": nn.Tanh()}))
    text = explain(model, (torch.randn(2, 4),), None, Options(), passes=True)
    assert "\x1b" not in text and r"[red]:smile:\x1b[2J\n" in text


def test_a_step_too_large_for_this_machine_is_still_explained():
    model = nn.Sequential(nn.Upsample(scale_factor=2**16), nn.Conv2d(3, 8, 1), nn.ReLU())
    text = explain(model, (torch.randn(2, 3, 16, 16),), None, Options())
    assert "TiB" in text and "leave out workspaces" in text
