"""Small passes over the joint graph, keyed on ops. `gradckpt.graph` explains the terms."""

from collections.abc import Callable

from torch.fx import Graph

from gradckpt.rewrite.batch_norm import offer_batch_norm_replay, split_batch_norm
from gradckpt.rewrite.convolution import split_convolution_backward
from gradckpt.rewrite.copies import drop_saved_copies
from gradckpt.rewrite.ignored_outputs import guard_ignored_outputs
from gradckpt.rewrite.masks import offer_packed_masks
from gradckpt.rewrite.pooling import offer_packed_pool_indices
from gradckpt.rewrite.recurrent import keep_lstm_workspaces
from gradckpt.rewrite.shape_only import drop_unread_arguments
from gradckpt.rewrite.snapshots import snapshot_state


def passes_for(fused: bool) -> list[Callable[[Graph], None]]:
    """The passes of the `scheduled` form, in order. Those that only offer alternatives come last."""
    return [
        drop_unread_arguments,
        drop_saved_copies,
        keep_lstm_workspaces,
        *([split_batch_norm] if fused else []),
        snapshot_state,
        guard_ignored_outputs,
        split_convolution_backward,
        offer_batch_norm_replay,
        offer_packed_masks,
        offer_packed_pool_indices,
    ]
