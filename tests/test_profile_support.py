"""Small models, and a yardstick that shares no code with gradckpt's own measurements."""

import itertools

import torch
from torch import nn
from torch.profiler import ProfilerActivity


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        self.outer = nn.Conv2d(width, width, 1)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return torch.relu(x + self.drop(self.outer(self.inner(x))))


class Net(nn.Module):
    def __init__(self, depth=3, width=8):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 5)

    def stem(self, x):
        return self.act(self.norm(self.conv(x)))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def images(batch=4):
    return torch.randn(batch, 3, 16, 16)


def classify(forward, *args, amp=False):
    with torch.autocast("cpu", enabled=amp):
        logits = forward(*args)
        loss = nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))
    loss.backward()


def allocator_peak(run):
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        run()
    events = [event for event in record.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def step_peak(forward, *args, amp=False):
    classify(forward, *args, amp=amp)  # allocates the gradients
    return allocator_peak(lambda: classify(forward, *args, amp=amp))
