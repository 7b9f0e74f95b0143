"""Trains with a generated module. First run `gradckpt compile examples/resnet50.py` in the current folder."""

import sys

import torch
import typer
from resnet50 import build, example_inputs


def main(steps: int = 3) -> None:
    sys.path.insert(0, "")  # the generated file is in the current folder, not beside this script
    from resnet50_ckpt import Checkpointed

    model = Checkpointed(build())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    (images,) = example_inputs()
    labels = torch.randint(1000, (len(images),))
    for step in range(steps):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}  loss {loss.item():.4f}")


if __name__ == "__main__":
    typer.run(main)
