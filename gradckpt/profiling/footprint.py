"""The memory that training takes whatever the batch."""

from dataclasses import dataclass
from typing import Self

import torch

from gradckpt.measure.memory import allocated_bytes

# Tensors that the optimizer keeps for each trained parameter: Adam's two moments, and SGD's momentum.
_STATES = {"adam": 2, "sgd": 1, "none": 0}
# More than this outside torch's allocator belongs to other processes.
_LARGEST_CUDA_CONTEXT = 2**30


@dataclass(frozen=True)
class Footprint:
    weights: int  # with the buffers
    gradients: int
    optimizer_state: int
    context: int  # CUDA's own
    optimizer_scratch: int  # only during the optimizer's step, when the activations are gone

    @classmethod
    def of(cls, model: torch.nn.Module, optimizer: str, device: torch.device) -> Self:
        def sizes(tensors: list[torch.Tensor]) -> list[int]:
            return [allocated_bytes(tensor.nbytes, device) for tensor in tensors if tensor.device == device]

        trained = sizes([parameter for parameter in model.parameters() if parameter.requires_grad])
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            context = min(total - free - torch.cuda.memory_reserved(device), _LARGEST_CUDA_CONTEXT)
            adam_scratch = sum(trained)  # it takes the roots of all second moments at once
        else:
            # One parameter at a time: a root and a quotient, while the last parameter's quotient is still there.
            context, adam_scratch = 0, max((last + 2 * size for last, size in zip([0, *trained], trained)), default=0)
        return cls(
            weights=sum(sizes([*model.parameters(), *model.buffers()])),
            gradients=sum(trained),
            optimizer_state=_STATES[optimizer] * sum(trained),
            context=context,
            optimizer_scratch=adam_scratch * (optimizer == "adam"),
        )

    @property
    def resident(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.context
