"""Real architectures, at the smallest sizes that keep their structure, against eager at the least memory."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import distributions, nn
from torch.nn import functional as F
from torchvision import models
from torchvision.models.segmentation.deeplabv3 import DeepLabHead, DeepLabV3
from torchvision.models.video import resnet as video
from training import FORMS, Net, assert_loops_match, assert_trains_like_eager, block, images, loss_of, state_of

import gradckpt


class UNet(nn.Module):
    def __init__(self, width=8, levels=3):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.down = nn.ModuleList(block(width) for _ in range(levels))
        self.up = nn.ModuleList(nn.ConvTranspose2d(width, width, 2, 2) for _ in range(levels))
        self.mix = nn.ModuleList(nn.Sequential(nn.Conv2d(2 * width, width, 1), block(width)) for _ in range(levels))

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        for up, mix in zip(self.up, self.mix):
            x = mix(torch.cat([up(x), skips.pop()], 1))
        return x


class WrittenInAten(Net):
    def merge(self, x, block):
        conv, norm, _ = block
        y = torch._convolution(x, conv.weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, False, False, True, True)
        y = torch.batch_norm(y, norm.weight, norm.bias, norm.running_mean, norm.running_var, True, 0.1, 1e-5, True)
        return torch.relu_(torch.add(y, x))


class VAE(Net):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(nn.ConvTranspose2d(4, 8, 3, padding=1), block(), nn.Conv2d(8, 3, 1))

    def forward(self, x):
        mean, scale = self.features(x).chunk(2, 1)
        posterior = distributions.Normal(mean, F.softplus(scale) + 1e-3)
        divergence = distributions.kl_divergence(posterior, distributions.Normal(0.0, 1.0))
        return self.decoder(posterior.rsample()), divergence.mean()


class Categorical(Net):
    def forward(self, x):
        logits = super().forward(x)
        choice = distributions.OneHotCategorical(logits=logits)
        straight = distributions.OneHotCategoricalStraightThrough(logits=logits).rsample()
        return F.gumbel_softmax(logits, hard=True), choice.log_prob(choice.sample()), straight


class Policy(Net):
    def __init__(self):
        super().__init__()
        self.log_std = nn.Parameter(torch.zeros(5))

    def forward(self, x):
        policy = distributions.Independent(distributions.Normal(super().forward(x), self.log_std.exp()), 1)
        action = policy.sample()
        return action, policy.log_prob(action), policy.entropy(), policy


class Mixture(Net):
    def forward(self, x):
        pooled = self.features(x).mean((2, 3))
        components = distributions.Normal(pooled[:, :3], pooled[:, 3:6].exp())
        mixture = distributions.MixtureSameFamily(
            distributions.Categorical(logits=self.head(pooled)[:, :3]), components
        )
        return mixture.log_prob(x[:, 0, 0, 0])


def small_resnet(block=models.resnet.Bottleneck, **options):
    return models.ResNet(block, [1, 1, 1, 1], 10, **options)


def deeplab():
    resnet = small_resnet(width_per_group=8, replace_stride_with_dilation=[False, True, True])
    return DeepLabV3(torchvision.models._utils.IntermediateLayerGetter(resnet, {"layer3": "out"}), DeepLabHead(1024, 3))


def efficientnet():
    settings = [(1, 3, 1, 16, 16, 1), (4, 5, 2, 16, 24, 2)]
    return models.EfficientNet([models.efficientnet.MBConvConfig(*each) for each in settings], 0.2, num_classes=10)


def shallow_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=10, layers=(1, 1, 1, 1), channels=(16, 32, 32, 32), **options)


VISION = {
    "densenet": lambda: models.DenseNet(8, (3, 3), 16, drop_rate=0.1, num_classes=10),
    "unet": UNet,
    "deeplabv3": deeplab,
    "mobilenet_v3": lambda: models.mobilenet_v3_small(num_classes=10, width_mult=0.25),
    "efficientnet": efficientnet,
    "regnet": lambda: models.RegNet(models.regnet.BlockParams.from_init_params(4, 16, 12, 2, 8, se_ratio=0.25), 10),
    "convnext": lambda: models.ConvNeXt([models.convnext.CNBlockConfig(*c) for c in [(16, 32, 2), (32, None, 1)]], 0.1),
    "vit": lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32, dropout=0.1),
    "swin": lambda: models.SwinTransformer([2, 2], 16, [2, 2], [2, 2], [4, 4], num_classes=10),
    "resnet_d": shallow_timm("resnet50d", drop_path_rate=0.1),
    "se_resnet": shallow_timm("seresnet50"),
    "res2net": shallow_timm("res2net50_26w_4s"),
    "resnest": shallow_timm("resnest50d"),
    **{cls.__name__: cls for cls in (WrittenInAten, VAE, Categorical, Policy, Mixture)},
}


@pytest.mark.parametrize("name", VISION)
def test_image_models(name):
    assert_trains_like_eager(VISION[name], lambda batch: ((images(batch, 32),), {}))


@pytest.mark.parametrize("name", ["densenet", "unet", "vit", "VAE"])
def test_image_models_in_the_autograd_form(name):
    assert_trains_like_eager(VISION[name], lambda batch: ((images(batch, 32),), {}), backward="autograd")


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resnet(layout, amp, backward):
    def build():
        return shallow_timm("resnet50", zero_init_last=False)().to(memory_format=layout)

    def loop(model):
        for batch in (8, 8, 5):
            with torch.autocast("cpu", torch.bfloat16, enabled=amp):
                result = model(images(batch, 32).contiguous(memory_format=layout))
            loss_of(result).backward()
            yield state_of(model, output=result)

    assert_loops_match(build, loop, lambda: (None, None), backward=backward)


@pytest.mark.parametrize("name", ["unet", "deeplabv3"])
def test_channels_last_segmentation_where_the_gradient_arrives_in_another_layout(name):
    def inputs(batch):
        return (images(batch, 32).contiguous(memory_format=torch.channels_last),), {}

    assert_trains_like_eager(lambda: VISION[name]().to(memory_format=torch.channels_last), inputs, budget="1GiB")


def test_a_3d_resnet():
    def build():
        model = video.VideoResNet(video.BasicBlock, [video.Conv3DSimple] * 4, [1, 1, 1, 1], video.BasicStem, 10)
        model.layer3 = model.layer4 = nn.Identity()
        model.fc = nn.Linear(128, 10)
        return model

    assert_trains_like_eager(build, lambda batch: ((torch.randn(batch, 3, 4, 16, 16),), {}))


def text(batch, **more):
    mask = (torch.arange(12) < torch.randint(6, 12, (batch, 1))).long()
    return (), {"input_ids": torch.randint(50, (batch, 12)), "attention_mask": mask, **more}


SMALL = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
TRANSFORMERS = {
    "resnet": (
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        ),
        lambda batch: ((), {"pixel_values": images(batch, 32), "labels": torch.randint(2, (batch,))}),
    ),
    "bert": (
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(intermediate_size=32, **SMALL)),
        lambda batch: text(batch, labels=torch.randint(2, (batch,)), output_hidden_states=True),
    ),
    "bert_without_padding": (
        lambda: transformers.BertModel(transformers.BertConfig(intermediate_size=32, **SMALL)),
        lambda batch: text(batch, attention_mask=torch.ones(batch, 12, dtype=torch.long)),
    ),
    "gpt2": (
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)),
        lambda batch: text(batch, labels=torch.randint(50, (batch, 12))),
    ),
    "gpt2_without_a_mask": (
        lambda: transformers.GPT2Model(transformers.GPT2Config(attn_pdrop=0.0, **SMALL)),
        lambda batch: text(batch, attention_mask=None, use_cache=False),
    ),
}


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name, backward, searches):
    build, inputs = TRANSFORMERS[name]
    fast = assert_trains_like_eager(build, inputs, batches=(4, 4, 4), backward=backward)
    assert len(searches) == 1
    assert isinstance(fast(**inputs(4)[1]), transformers.utils.ModelOutput)


def test_heads_that_share_keys_differ_only_by_rounding():
    """Eager has no mask here and sums over the heads inside the kernel, but the trace has one."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    tolerance = {"rtol": 1e-4, "atol": 1e-6}
    assert_trains_like_eager(lambda: transformers.LlamaModel(config), text, tolerance=tolerance)


def test_a_distribution_still_checks_its_arguments():
    distributions.Distribution.set_default_validate_args(True)  # torch.compile turns this off for the process
    fast = gradckpt.compile(Policy(), (images(),))
    with pytest.raises(ValueError, match=r"distribution at test_models\.py"):
        fast(images() * float("nan"))
