"""Each op that Caffe export supports, in both Caffe runtimes, on an image with odd and unequal sides."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from test_export_support import Apply, as_if_trained, assert_matches
from torch import nn

import gradckpt

pytest_plugins = ["test_export_support"]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=.same.")

SHAPE = (2, 6, 13, 10)


def after_convolution(function):
    """OpenCV folds some layers into a convolution before them, and only some forms of those layers."""
    return Apply(lambda x, convolution: function(convolution(x)), nn.Conv2d(6, 6, 3, padding=1))


def poolings(function, **options):
    settings = [(2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), (2, 3, 1), (1, 3, 0), (5, 4, 2), ((3, 2), (2, 4), (1, 0))]
    return Apply(
        lambda x: [
            function(x, *setting, ceil_mode=ceil_mode, **options)
            for setting, ceil_mode in itertools.product(settings, [False, True])
        ]
    )


def resizings(mode, **options):
    sizes = [{"scale_factor": 2}, {"scale_factor": (3, 1)}, {"scale_factor": 1.7}, {"size": (27, 21)}, {"size": 5}]
    return Apply(lambda x: [F.interpolate(x, mode=mode, **size, **options) for size in sizes])


def each_of(*layers, before=lambda x: x):
    return Apply(lambda x, *layers: [layer(before(x)) for layer in layers], *layers)


def rows(x):
    return x.flatten(2)


ADAPTIVE_SIZES = [1, (1, 5), (6, 5), (4, 3), (13, 10), (20, 7)]
CHANNELS, PIXELS = torch.linspace(1, 2, 6).view(6, 1, 1), torch.linspace(1, 2, 130).view(13, 10)

CASES = {
    "convolution": lambda: each_of(
        nn.Conv2d(6, 4, 3, 2, 1),
        nn.Conv2d(6, 4, (1, 5), (2, 1), (0, 2), bias=False),
        nn.Conv2d(6, 9, 3, groups=3),
        nn.Conv2d(6, 6, 3, 2, 1, groups=6),
        nn.Conv2d(6, 4, 3, padding=(2, 3), dilation=(2, 3)),
        nn.Conv2d(6, 4, (2, 4), padding="same"),
        nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect"),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(6, 4, 3)),
        nn.utils.parametrizations.spectral_norm(nn.Conv2d(6, 4, 3)),
    ),
    "transposed convolution": lambda: each_of(
        nn.ConvTranspose2d(6, 4, 2, 2),
        nn.ConvTranspose2d(6, 4, 1, padding=1),
        nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1),
        nn.ConvTranspose2d(6, 4, (3, 2), (3, 2), (1, 0), output_padding=(2, 0), bias=False),
        nn.ConvTranspose2d(6, 9, 4, 2, 1, groups=3),
        nn.ConvTranspose2d(6, 4, 3, 2, 2, dilation=2),
    ),
    "depthwise convolution at OpenCV's weak spots": lambda: each_of(
        nn.Conv2d(6, 6, 3, padding=1, dilation=2, groups=6),
        nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Conv2d(6, 6, 3, padding=1, groups=6)),
        nn.Sequential(nn.AdaptiveMaxPool2d((1, 5)), nn.Conv2d(6, 6, 3, 2, 1, groups=6)),
    ),
    "batch norm after upsampling": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.BatchNorm2d(6)),
    "a window larger than the image": lambda: each_of(
        nn.MaxPool2d(11, 3, ceil_mode=True), nn.AvgPool2d(13, 4, 1, ceil_mode=True)
    ),
    "one dimension": lambda: each_of(
        nn.Sequential(nn.Conv1d(6, 4, 5, 2, 2), nn.BatchNorm1d(4), nn.PReLU(4), nn.MaxPool1d(3, 2, 1)),
        nn.ConvTranspose1d(6, 4, 3, 2, output_padding=1),
        nn.AdaptiveAvgPool1d(7),
        nn.InstanceNorm1d(6, affine=True),
        nn.Upsample(scale_factor=2),
        before=rows,
    ),
    "three dimensions": lambda: each_of(nn.Conv3d(2, 4, 3, (1, 2, 2), 1), before=lambda x: x.unflatten(1, (2, 3))),
    "normalisation": lambda: each_of(
        nn.BatchNorm2d(6, eps=0.1),
        nn.BatchNorm2d(6, affine=False),
        nn.InstanceNorm2d(6, eps=0.1),
        nn.InstanceNorm2d(6, affine=True),
        nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
        nn.GroupNorm(2, 6),
        nn.LayerNorm(10),
        nn.LayerNorm([6, 13, 10]),
    ),
    "activations": lambda: each_of(
        *(nn.ReLU(), nn.LeakyReLU(0.2), nn.PReLU(), nn.PReLU(6), nn.ReLU6(), nn.Sigmoid(), nn.Tanh(), nn.SiLU()),
        *(nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(-0.5, 2), nn.ELU(0.7), nn.SELU(), nn.CELU(2), nn.GELU("tanh")),
        before=lambda x: x * 4,
    ),
    "in-place activations": lambda: each_of(
        nn.ReLU(True),
        nn.ReLU6(True),
        nn.SiLU(True),
        nn.Hardswish(True),
        nn.LeakyReLU(0.1, True),
        before=lambda x: x * 4,
    ),
    "tiny values through a clamp": lambda: Apply(lambda x: [F.relu6(x * 1e-8), x.clamp(-1e6, 1e6)]),
    "softmax": lambda: Apply(
        lambda x: [x.softmax(1), x.softmax(-1), x.flatten(1).softmax(1), (x.flatten(1) * 100).log_softmax(1)]
    ),
    "max pooling": lambda: poolings(F.max_pool2d),
    "average pooling": lambda: poolings(F.avg_pool2d),
    "average pooling without the padding": lambda: poolings(F.avg_pool2d, count_include_pad=False),
    "average pooling with a divisor": lambda: poolings(F.avg_pool2d, divisor_override=2),
    "adaptive average pooling": lambda: each_of(*map(nn.AdaptiveAvgPool2d, ADAPTIVE_SIZES)),
    "adaptive max pooling": lambda: each_of(*map(nn.AdaptiveMaxPool2d, ADAPTIVE_SIZES)),
    "reductions": lambda: Apply(
        lambda x: [x.mean((2, 3)), x.mean(1, True), x.sum(-1), x.amax((1, 3)), x.max(1).values, x.mean((1, 2, 3))]
    ),
    "nearest": lambda: resizings("nearest"),
    "nearest-exact": lambda: resizings("nearest-exact"),
    "bilinear": lambda: resizings("bilinear"),
    "bilinear with aligned corners": lambda: resizings("bilinear", align_corners=True),
    "bicubic": lambda: resizings("bicubic"),
    "padding": lambda: Apply(
        lambda x: [F.pad(x, [0, 1, 2, 0]), F.pad(x, [-1, 2, -2, -1, 1, 1]), F.pad(x, [1, 2, 3, 0], "replicate")]
    ),
    "arithmetic": lambda: Apply(
        lambda x: [x + x, x * x, torch.sub(x, x.tanh(), alpha=3), 1 - x / 3, -x, x / (x.abs() + 1), x.exp().sqrt()]
    ),
    "constants": lambda: after_convolution(
        lambda x: [(x - CHANNELS) / CHANNELS, PIXELS * x, CHANNELS * PIXELS - x, x + PIXELS[:, :1], x * PIXELS[0]]
    ),
    "a constant per pixel": lambda: after_convolution(lambda x: x * PIXELS),
    "a scaled power": lambda: Apply(lambda x: [x**2 * 3 + 1, 2 / x.exp(), x.abs().sqrt() - 1]),
    "a square": lambda: after_convolution(lambda x: (2 * x + 1) ** 2),
    "a weighted residual": lambda: Apply(
        lambda x, convolution: torch.sub(convolution(x), x, alpha=2).relu(), nn.Conv2d(6, 6, 3, padding=1)
    ),
    "gates": lambda: after_convolution(
        lambda x: [
            x * x.mean((2, 3), True).sigmoid(),
            x.amax((2, 3), True).expand_as(x) * x,
            x * x.mean(1, True),
            x * x.mean(3, True),
            x * x.mean((1, 2, 3), True),
            x + x.mean((2, 3), True),
            torch.maximum(x, x.mean(2, True)),
        ]
    ),
    "slices and concatenation": lambda: Apply(
        lambda x: [
            torch.cat(x.chunk(3, 1)[::-1], 1),
            torch.cat([x, x[:, :, 2:-3]], -2),
            torch.cat([x[..., ::2], x[..., 1::2]], 1),
            torch.stack([x[:, 1], x[:, -1]], 2),
            x.split([4, 6], 3)[1],
            x.unbind(1)[2],
        ]
    ),
    "linear": lambda: Apply(
        lambda x, flat, norm, per_row: [norm(flat(x.view(len(x), -1))), per_row(x), per_row(x).flatten(1, 2)],
        *(nn.Linear(780, 5), nn.BatchNorm1d(5), nn.Linear(10, 3, bias=False)),
    ),
    "channel shuffle": lambda: Apply(lambda x: x.unflatten(1, (2, 3)).transpose(1, 2).flatten(1, 2)),
    "channels last": lambda: Apply(lambda x: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1)),
    "dropout": lambda: nn.Sequential(nn.Dropout(), nn.Dropout2d(), nn.Flatten(), nn.Linear(780, 5), nn.Dropout()),
    "outputs that are read again": lambda: Apply(lambda x: [x, (y := x.relu()), y, y.sigmoid()]),
}


@pytest.fixture(scope="module", params=CASES)
def exported(request, tmp_path_factory):
    pytest.importorskip("cv2")
    torch.manual_seed(0)
    model = as_if_trained(CASES[request.param](), SHAPE)
    return model, gradckpt.export(model, torch.randn(SHAPE), tmp_path_factory.mktemp("op") / "net.prototxt")


def test_matches_torch(exported, run_caffe):
    model, result = exported
    x = torch.randn(5, *SHAPE[1:])
    assert_matches(run_caffe(result.files[0], result.outputs, **{result.inputs[0]: x}), model, x)
