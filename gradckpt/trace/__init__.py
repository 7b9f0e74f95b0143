"""Records a model's forward and backward pass as one torch.fx graph of aten ops, without running it."""

from gradckpt.trace.capture import Trace, survey_calls, trace_inference, trace_step

__all__ = ["Trace", "survey_calls", "trace_inference", "trace_step"]
