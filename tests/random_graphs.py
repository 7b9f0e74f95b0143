"""Random models: branches, views, in-place ops, shared weights, dropout and norms."""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

WIDTH = 8


def write_slice(x, y):
    x = x.clone()
    x[:, 2:6].mul_(y[:, :4].sigmoid())
    return x


def write_through_view(x, y):
    z = x + y
    z.flatten(2)[:, :, ::2].add_(1.0)
    return z


def chain_in_place(x, y):
    z = x * 1.5
    z += y
    return F.hardswish(z, inplace=True)


# Each keeps the shape, and takes the layers of the model, two earlier tensors and a number.
OPS = {
    "conv": lambda m, x, y, k: m.convs[k](x),
    "shared_weight": lambda m, x, y, k: F.conv_transpose2d(x, m.convs[0].weight, padding=1),
    "linear": lambda m, x, y, k: m.linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    "norm": lambda m, x, y, k: m.norms[k](x),
    "conv_norm_relu": lambda m, x, y, k: m.norms[0](m.convs[k](x)).relu_(),
    "relu": lambda m, x, y, k: x.relu(),
    "gelu": lambda m, x, y, k: F.gelu(x),
    "tanh": lambda m, x, y, k: x.tanh(),
    "add": lambda m, x, y, k: x + y,
    "mul": lambda m, x, y, k: x * y.tanh(),
    "gate": lambda m, x, y, k: x * y.mean((2, 3), keepdim=True).sigmoid(),
    "softmax": lambda m, x, y, k: x.softmax(k + 1),
    "transpose": lambda m, x, y, k: x.transpose(2, 3),
    "shuffle": lambda m, x, y, k: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    "split_and_cat": lambda m, x, y, k: torch.cat([x.chunk(2, 1)[1], y.split(4, 1)[0]], 1),
    "pool": lambda m, x, y, k: F.max_pool2d(x, 3, 1, 1) if k else F.avg_pool2d(x, 3, 1, 1),
    "down_and_up": lambda m, x, y, k: F.interpolate(F.max_pool2d(x, 2), scale_factor=2),
    "dropout": lambda m, x, y, k: F.dropout(x, 0.25) if k else F.dropout2d(x, 0.25),
    "noise": lambda m, x, y, k: x + 0.1 * torch.randn_like(x),
    "detach": lambda m, x, y, k: x + y.detach(),
    "moving_average": lambda m, x, y, k: x - m.centre.lerp_(y.detach().mean((0, 2, 3), keepdim=True), 0.5),
    "write_slice": lambda m, x, y, k: write_slice(x, y),
    "write_through_view": lambda m, x, y, k: write_through_view(x, y),
    "chain_in_place": lambda m, x, y, k: chain_in_place(x, y),
}

# An op, how far back its two arguments are, and its number.
steps = st.tuples(st.sampled_from(list(OPS)), st.sampled_from([1, 1, 1, 2, 3]), st.integers(1, 6), st.integers(0, 2))
programs = st.lists(steps, min_size=3, max_size=16)


class RandomModel(nn.Module):
    def __init__(self, program, outputs=1):
        super().__init__()
        self.program, self.outputs = program, outputs
        self.stem = nn.Conv2d(3, WIDTH, 1)
        self.convs = nn.ModuleList(
            nn.Conv2d(WIDTH, WIDTH, k, padding=k // 2, groups=n) for k, n in [(3, 1), (1, 1), (3, 8)]
        )
        self.norms = nn.ModuleList(
            [nn.BatchNorm2d(WIDTH), nn.GroupNorm(2, WIDTH), nn.InstanceNorm2d(WIDTH, affine=True)]
        )
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("centre", torch.zeros(1, WIDTH, 1, 1))

    def forward(self, x):
        values = [self.stem(x)]
        for name, first, second, number in self.program:
            values.append(
                OPS[name](self, values[max(-first, -len(values))], values[max(-second, -len(values))], number)
            )
        return [value.mean((2, 3)) for value in values[-self.outputs :]]
