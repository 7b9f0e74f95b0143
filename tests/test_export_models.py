"""Whole architectures, with weights and statistics as if trained, in all three runtimes."""

from itertools import pairwise

import onnx
import pytest
import torch
import torch.nn.functional as F
from test_export_support import as_if_trained, assert_matches, run_onnxruntime
from torch import nn

import gradckpt

pytest_plugins = ["test_export_support"]
timm, models = pytest.importorskip("timm"), pytest.importorskip("torchvision.models")


class UNet(nn.Module):
    def __init__(self, widths=(8, 16, 32, 64)):
        super().__init__()
        self.down = nn.ModuleList(map(self.stage, (3, *widths), widths))
        self.up = nn.ModuleList(self.stage(wide + narrow, narrow) for narrow, wide in pairwise(widths))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for stage, skip in zip(self.up[::-1], skips[::-1]):
            x = stage(torch.cat([F.interpolate(x, size=skip.shape[2:], mode="nearest"), skip], dim=1))
        return self.head(x)


def narrow_vgg():
    """VGG-11 with its 4096-wide classifier cut down, which would make each file 500 MB."""
    with torch.device("meta"):
        model = models.vgg11_bn()
    model.features = models.vgg.make_layers(models.vgg.cfgs["A"], batch_norm=True)
    for index, sizes in {0: (512 * 7 * 7, 64), 3: (64, 64), 6: (64, 10)}.items():
        model.classifier[index] = nn.Linear(*sizes)
    return model


ODD, EVEN = (2, 3, 67, 53), (2, 3, 64, 64)
CAFFE_MODELS = {
    "resnet18": models.resnet18,
    "resnet50": models.resnet50,
    "resnext": lambda: models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], groups=32, width_per_group=4),
    "se-resnet": lambda: timm.create_model("seresnet18"),
    "densenet": models.densenet121,
    "mobilenet_v2": models.mobilenet_v2,
    "mobilenet_v3": models.mobilenet_v3_small,
    "vgg": narrow_vgg,
    "unet": UNet,
}
ONNX_MODELS = {
    **CAFFE_MODELS,
    # Torch's exporter takes a tenth of a second a layer.
    "densenet": lambda: models.DenseNet(block_config=(2, 3, 3, 2)),
    "vit": lambda: models.VisionTransformer(64, 16, num_layers=2, num_heads=3, hidden_dim=48, mlp_dim=96),
    "convnext": lambda: timm.create_model("convnext_atto"),
}


def export_trained(build, shape, path):
    torch.manual_seed(0)
    model = as_if_trained(build(), shape)
    gradckpt.export(model, torch.randn(shape), path)
    return model, torch.randn(4, *shape[1:])


@pytest.mark.parametrize("name", ONNX_MODELS)
def test_onnx_matches_torch(name, tmp_path):
    path = tmp_path / "net.onnx"
    model, x = export_trained(ONNX_MODELS[name], EVEN if name == "vit" else ODD, path)
    onnx.checker.check_model(path)
    assert_matches(run_onnxruntime(path, x=x), model, x)
    path.unlink()


@pytest.fixture(
    scope="module",
    params=[*((name, ODD) for name in CAFFE_MODELS), ("resnet18", EVEN), ("unet", EVEN)],
    ids=lambda case: f"{case[0]}-{case[1][2]}x{case[1][3]}",
)
def exported_to_caffe(request, tmp_path_factory):
    pytest.importorskip("cv2")
    path = tmp_path_factory.mktemp("model") / "net.prototxt"
    name, shape = request.param
    yield path, *export_trained(CAFFE_MODELS[name], shape, path)
    path.with_suffix(".caffemodel").unlink()


def test_caffe_matches_torch(exported_to_caffe, run_caffe):
    path, model, x = exported_to_caffe
    assert_matches(run_caffe(path, x=x), model, x)
