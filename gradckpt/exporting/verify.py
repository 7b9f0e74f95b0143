"""Compare an exported file, running in its own runtime, with the model running in torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradckpt.errors import GradckptError, origin_of
from gradckpt.exporting.inference import Inference

Feed = dict[str, np.ndarray]
# Runs an exported file on each feed, and returns for each the outputs of the given names.
Runner = Callable[[list[Feed], list[str]], Sequence[Sequence[np.ndarray]]]

FREE_BATCH_HINT = "an export must take any batch size: write `x.flatten(1)` or `x.shape[0]`, not a literal size"


@dataclass(frozen=True)
class Trial:
    """Inputs of one batch size, and torch's outputs for them."""

    batch: int
    inputs: list[Tensor]
    outputs: dict[str, Tensor]


class Reference:
    """What torch computes, for an exported file to be held to."""

    def __init__(self, inference: Inference, tolerance: float) -> None:
        self.inference, self.tolerance = inference, tolerance
        self.trials: list[Trial] = []
        self.add_trial(3, fresh_values=True)
        try:
            self.add_trial(1)
        except GradckptError:
            # A model that itself cannot take a lone sample, say for `squeeze()`, is no worse for being exported.
            self.add_trial(2)
        self.output_names = list(self.trials[0].outputs)
        if not self.output_names:
            raise GradckptError(
                f"{inference.title} returns no tensor",
                hint="return tensors from `forward`, alone or in tuples, lists, dicts or dataclasses",
            )
        if all(output.isnan().any() for trial in self.trials for output in trial.outputs.values()):
            raise GradckptError(
                f"{inference.title} returns NaN in eval mode, so an export could not be verified",
                hint="check the weights, the running statistics and the example input",
            )

    def add_trial(self, batch: int, fresh_values: bool = False) -> None:
        inputs = self.inference.inputs_at(batch)
        if fresh_values:
            generator = torch.Generator().manual_seed(0)
            batched = self.inference.is_batched
            inputs = [_redrawn(tensor, generator) if varies else tensor for tensor, varies in zip(inputs, batched)]
        try:
            self.trials.append(Trial(batch, inputs, self._run_torch(inputs)))
        except Exception as error:
            shapes = ", ".join("x".join(map(str, tensor.shape)) or "a scalar" for tensor in inputs)
            raise GradckptError(
                f"{self.inference.title} fails in eval mode at batch size {batch} (input {shapes})",
                origin=origin_of(error),
                detail=f"{type(error).__name__}: {error}",
                hint=f"check that the example input suits the model; {FREE_BATCH_HINT}",
            ) from error

    def verify(self, runtime: str, run: Runner) -> float:
        """The largest relative difference of `run` from torch. Refuses one above the tolerance."""
        heading = f"the export of {self.inference.title} does not match torch in {runtime}"
        arrays = [[tensor.numpy() for tensor in trial.inputs] for trial in self.trials]
        try:
            answers = run([dict(zip(self.inference.input_names, inputs)) for inputs in arrays], self.output_names)
        except Exception as error:
            detail = f"It does not run at every batch size tried:\n{str(error).strip()}"
            raise GradckptError(heading, detail=detail, hint=FREE_BATCH_HINT) from error
        largest = 0.0
        for trial, results in zip(self.trials, answers, strict=True):
            for (name, output), result in zip(trial.outputs.items(), results):
                place = f"At batch size {trial.batch}, {name!r}"
                # OpenCV pads vectors to matrices, and `squeeze()` drops a batch of one.
                if result.squeeze().shape != output.squeeze().shape:
                    detail = f"{place} has shape {result.shape}, not {tuple(output.shape)}."
                    raise GradckptError(heading, detail=detail, hint=FREE_BATCH_HINT)
                difference = relative_difference(result.reshape(output.shape), output.numpy())
                if difference > self.tolerance:
                    detail = f"{place} differs by {difference:.1e} of its largest value; {self.tolerance:g} is allowed."
                    raise GradckptError(heading, detail=detail, hint=self._likely_cause(trial))
                largest = max(largest, difference)
        return largest

    def _run_torch(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        # The model may write to its inputs, or return a buffer that it later changes.
        outputs = self.inference.named_outputs([tensor.clone() for tensor in inputs])
        return {name: output.detach().clone() for name, output in outputs.items()}

    def _likely_cause(self, trial: Trial) -> str:
        again = self._run_torch(trial.inputs)
        if any(relative_difference(again[name].numpy(), output.numpy()) for name, output in trial.outputs.items()):
            return (
                "the model gives different results from call to call in eval mode: look for random draws, "
                "such as `F.dropout` without `training=self.training`, and for state that `forward` changes"
            )
        return "look for code that depends on the batch size, or, if the difference is small, raise the tolerance"


def relative_difference(result: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference as a share of the largest expected value. Infinities and NaN must agree."""
    finite = np.isfinite(expected)
    if not (np.array_equal(result[~finite], expected[~finite], equal_nan=True) and np.isfinite(result[finite]).all()):
        return np.inf
    values = expected[finite].astype(np.float64)
    scale = max(np.abs(values).max(initial=0), np.finfo(np.float32).tiny)
    return float(np.abs(result[finite] - values).max(initial=0) / scale)


def _redrawn(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Other samples like those in `tensor`. One of zeros would hide most faults, so that gets noise instead."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return tensor
    if tensor.min() == tensor.max():
        return tensor + torch.rand(tensor.shape, generator=generator)
    return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view_as(tensor)
