"""Times tracing, planning and emitting, without verification. Run it twice, so that the caches are warm."""

import resource
import time

import torch
import torchvision
import typer
from torch import nn
from torchvision.models.resnet import Bottleneck

from gradckpt.options import Options
from gradckpt.planner import Planner
from gradckpt.trace import trace_step


def resnet1001() -> nn.Module:
    """For 32x32 images: three stages of 111 bottlenecks."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, padding=1)]
    for inputs, width, stride in [(16, 16, 1), (64, 32, 2), (128, 64, 2)]:
        shortcut = nn.Sequential(nn.Conv2d(inputs, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width))
        layers += [Bottleneck(inputs, width, stride, shortcut), *(Bottleneck(4 * width, width) for _ in range(110))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def main(name: str, budgets: list[str], batch: int = 16) -> None:
    """NAME is a torchvision model or resnet1001. A budget may also be `knee`."""
    model, size = (resnet1001(), 32) if name == "resnet1001" else (torchvision.models.get_model(name), 224)
    for budget in budgets:
        start = time.perf_counter()
        trace = trace_step(model, (torch.randn(batch, 3, size, size),))
        planner = Planner(trace, Options.parse(None if budget == "knee" else budget))
        plan = planner.plan()
        planner.emit(plan)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        share = plan.peak / planner.eager_peak
        print(f"{name} {budget}: {time.perf_counter() - start:.1f} s, {resident:.2f} GiB resident, plan at {share:.1%}")


if __name__ == "__main__":
    typer.run(main)
