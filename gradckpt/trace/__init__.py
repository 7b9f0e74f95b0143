"""Records a model's forward and backward pass as one torch.fx graph of aten ops, without running it."""

from gradckpt.trace.capture import Trace, trace_inference, trace_step

__all__ = ["Trace", "trace_inference", "trace_step"]
