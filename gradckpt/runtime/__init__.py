"""What a generated file imports. The names and signatures here are part of its format."""

from gradckpt.runtime import sync_batch_norm  # noqa: F401  (registers two ops)
from gradckpt.runtime.checkpoint import InputVars, checkpoint
from gradckpt.runtime.frame import Step
from gradckpt.runtime.kernel import kernel
from gradckpt.runtime.module import FORMAT, CheckpointedModule, load_source, original_of
from gradckpt.runtime.primitives import (
    batch_norm_apply,
    batch_norm_statistics,
    cumulative_momentum,
    expect,
    filled,
    lstm_layer,
    pack_bits,
    pack_pool_indices,
    relu_backward_from_bits,
    stand_in,
    unpack_bits,
    unpack_pool_indices,
)
from gradckpt.torch_private import cudnn_flags

__all__ = [
    "FORMAT",
    "CheckpointedModule",
    "InputVars",
    "Step",
    "batch_norm_apply",
    "batch_norm_statistics",
    "checkpoint",
    "cudnn_flags",
    "cumulative_momentum",
    "expect",
    "filled",
    "kernel",
    "load_source",
    "lstm_layer",
    "original_of",
    "pack_bits",
    "pack_pool_indices",
    "relu_backward_from_bits",
    "stand_in",
    "unpack_bits",
    "unpack_pool_indices",
]
