"""Keeps verification from talking to other processes, which may not be verifying at the same moment."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gradckpt.trace import Trace


def _gather_list(outputs: list[Tensor], ours: Tensor, *args: Any, **kwargs: Any) -> None:
    for output in outputs:
        output.copy_(ours)


def _gather(output: Tensor, ours: Tensor, *args: Any, **kwargs: Any) -> None:
    output.view(-1, ours.numel()).copy_(ours)


def without_other_processes(trace: Trace) -> AbstractContextManager:
    """Has SyncBatchNorm find that every process holds this one's batch."""
    if not trace.graph.find_nodes(op="call_function", target=torch.ops.gradckpt.sync_batch_norm.default):
        return nullcontext()
    gathers: dict[str, Any] = {
        "all_gather": _gather_list,
        "all_gather_into_tensor": _gather,
        "all_gather_single": _gather,
    }
    return mock.patch.multiple(torch.distributed, create=True, all_reduce=lambda *args, **kwargs: None, **gathers)
