"""Trains each of torchvision's ResNets for two steps, eagerly and compiled, and compares the bits."""

import copy
import itertools
import logging

import torch
import torchvision
import typer

import gradckpt

NAMES = ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d", "wide_resnet50_2"]


def trained(model: torch.nn.Module, images: torch.Tensor, amp: bool) -> list[torch.Tensor]:
    seen = []
    for batch in images:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=amp):
            seen.append(model(batch))
        seen[-1].float().square().mean().backward()
    return [*seen, *model.buffers(), *(parameter.grad for parameter in model.parameters())]


def main(batch: int = 4, size: int = 64, device: str = "cpu", names: list[str] = NAMES) -> None:
    logging.getLogger("gradckpt").setLevel("WARNING")
    torch.backends.cudnn.deterministic = True
    images = torch.randn(2, batch, 3, size, size, device=device)
    for name, amp in itertools.product(names, (False, True)):
        model = torchvision.models.get_model(name).to(device)
        expected = trained(copy.deepcopy(model), images, amp)
        for backward in ("scheduled", "autograd"):
            with torch.autocast(images.device.type, torch.bfloat16, enabled=amp):
                fast = gradckpt.compile(copy.deepcopy(model), (images[0],), backward=backward, kernels="aten")
            same = all(map(torch.equal, trained(fast, images, amp), expected))
            print(
                f"{name:16} {'bf16' if amp else 'fp32'} {backward:10} {'identical' if same else 'DIFFERENT'}",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
