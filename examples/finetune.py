"""Fine-tunes a pretrained ResNet-18 twice, eagerly and compiled, and compares the two loss curves.

The images are the handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI Machine Learning Repository).
The weights come from huggingface.co.
"""

import copy

import sklearn.datasets
import timm
import torch
import typer
from torch.nn import functional as F

import gradckpt


def losses(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, steps: int, batch: int) -> list[float]:
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    curve = []
    for _ in range(steps):
        chosen = torch.randint(len(images), (batch,))
        loss = F.cross_entropy(model(images[chosen]), labels[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


def main(steps: int = 100, batch: int = 32, size: int = 64, pretrained: bool = True) -> None:
    digits = sklearn.datasets.load_digits()
    grey = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    images, labels = F.interpolate(grey, size, mode="bilinear").repeat(1, 3, 1, 1), torch.tensor(digits.target)
    model = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=10, drop_rate=0.1).train()
    fast = gradckpt.compile(copy.deepcopy(model), (images[:batch],), budget="min")

    eager_curve, compiled_curve = (losses(each, images, labels, steps, batch) for each in (model, fast))
    print("step  eager       compiled")
    for step in sorted({*range(0, steps, 10), steps - 1}):
        print(f"{step:4}  {eager_curve[step]:.8f}  {compiled_curve[step]:.8f}")
    if compiled_curve != eager_curve:
        raise SystemExit("The loss curves differ.")
    print(f"All {steps} losses are identical.")


if __name__ == "__main__":
    typer.run(main)
