"""A model file: `gradckpt compile examples/resnet50.py` writes resnet50_ckpt.py."""

import torch
import torchvision


def build() -> torch.nn.Module:
    return torchvision.models.resnet50()


def example_inputs() -> tuple[torch.Tensor]:
    return (torch.randn(16, 3, 224, 224),)
