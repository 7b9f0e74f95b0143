"""DistributedDataParallel around a compiled model: `torchrun --nproc-per-node 2 examples/train_ddp.py`."""

import os

import torch
import torch.distributed as dist
import torchvision
import typer

import gradckpt


def main(steps: int = 10, batch: int = 16, size: int = 224) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)

    model = torchvision.models.resnet18(num_classes=10).to(device)
    torch.manual_seed(dist.get_rank())
    images = torch.randn(batch, 3, size, size, device=device)
    labels = torch.randint(10, (batch,), device=device)

    # Compile first, then wrap.
    model = torch.nn.parallel.DistributedDataParallel(gradckpt.compile(model, (images,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(steps):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}  loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
