"""Models that stock checkpointing, or a careless trace, gets silently wrong."""

import itertools
import random
import time
from dataclasses import dataclass

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from training import FORMS, Net, assert_loops_match, assert_trains_like_eager, images, state_of, step

import gradckpt


def changed(change, *more):
    def build():
        model = Net(*more)
        change(model)
        return model

    return build


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength=0.7):
        ctx.strength = strength
        return x

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3, x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.saved_tensors[0].clamp(-1, 1)


reverse = Reverse.apply


class CustomFunctions(Net):
    def merge(self, x, block):
        cubed, positive = Cube.apply(block(reverse(x, 0.5)).tanh())
        return reverse(x) + cubed * positive


class InPlaceAtEdges(Net):
    def merge(self, x, block):
        y = block(F.leaky_relu(x, 0.2, inplace=True)) * 2
        y += x
        return y


class InPlaceOnViews(Net):
    def merge(self, x, block):
        x = x + block(x)
        x[:, :4] *= 0.5
        x[:, :, 0] = 0.0
        x.flatten(2)[:, :, ::3].add_(0.25)
        return x


class InPlaceOnInput(Net):
    def forward(self, x):
        return super().forward(x.sub_(0.5).div_(2))


class ChangingBuffers(Net):
    def __init__(self):
        super().__init__()
        for name in ("mutated", "rebound", "repointed"):
            self.register_buffer(name, torch.ones(1, 8, 1, 1))

    def merge(self, x, block):
        x = x + block(x - self.mutated + self.repointed) / self.rebound
        mean = x.detach().mean((0, 2, 3), keepdim=True)
        self.mutated.lerp_(mean, 0.3)
        self.rebound = 0.5 * self.rebound + mean.abs()
        self.repointed.data = 0.5 * self.repointed + mean
        return x


class StopsGradients(Net):
    def merge(self, x, block):
        with torch.no_grad():
            gate = block(x).sigmoid()
        return x + gate * block(x.detach())


class AutocastRegion(Net):
    def merge(self, x, block):
        with torch.autocast("cpu", torch.bfloat16):
            return x + block(block(x))


class StochasticDepth(Net):
    def merge(self, x, block):
        y = F.dropout2d(block(x), 0.2)
        return x + F.rrelu(y - 0.1, training=True) * y.new_empty(len(y), 1, 1, 1).bernoulli_(0.7)


class ShapeArithmetic(Net):
    def merge(self, x, block):
        n, c, h, w = x.shape
        y = F.interpolate(block(F.adaptive_avg_pool2d(x, (h // 2 + 1, w // 2))), (h, w), mode="bilinear")
        shuffled = (x + y).view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)
        return shuffled / n**0.5 + torch.arange(n).view(n, 1, 1, 1) * torch.tensor(0.1) + torch.tensor(2).item()


@dataclass
class Result:
    logits: torch.Tensor
    extras: dict


class StructuredResult(Net):
    def forward(self, x):
        features = self.features(x)
        logits = self.head(features.mean((2, 3)))
        return Result(
            logits, {"stages": (features, features[:, :2]), "top": logits.argmax(1), "input": x, "loss": None}
        )


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.features(x).mean(3).transpose(1, 2))[0])[0])


class OwnCheckpoints(Net):
    reentrant = False

    def merge(self, x, block):
        return x + checkpoint(lambda x: block(x) * torch.rand(len(x), 1, 1, 1), x, use_reentrant=self.reentrant)


class ReentrantCheckpoints(OwnCheckpoints):
    reentrant = True


class GradientHook(Net):
    def merge(self, x, block):
        y = block(x)
        y.register_hook(lambda grad: 0.25 * grad)
        return x + y


def tie(model):
    model.blocks[2][0].weight = model.blocks[0][0].weight
    model.blocks.append(model.blocks[1])


def normalise_weights(model):
    parametrizations.weight_norm(model.stem)
    parametrizations.spectral_norm(model.blocks[0][0])
    nn.utils.spectral_norm(model.blocks[1][0])


def add_hooks(model):
    model.blocks[1].register_forward_pre_hook(lambda module, args: (args[0].tanh(),))
    model.blocks[2].register_forward_hook(lambda module, args, out: out * args[0].sigmoid())
    model.register_forward_hook(lambda module, args, out: 2 * out)


def vary_batch_norms(model):
    model.blocks[0][1].running_mean.normal_()
    model.blocks[0][1].eval()
    model.blocks[1][1].momentum = None
    model.blocks[2][1] = nn.BatchNorm2d(8, affine=False, track_running_stats=False)


def freeze(model):
    model.unused = nn.Linear(2, 2)
    for part in (model.stem, model.blocks[0], model.blocks[2][0]):
        part.requires_grad_(False)


EXACT = {
    cls.__name__: cls
    for cls in (
        *(CustomFunctions, InPlaceAtEdges, InPlaceOnViews, InPlaceOnInput, ChangingBuffers, StopsGradients),
        *(AutocastRegion, StochasticDepth, ShapeArithmetic, StructuredResult, Recurrent),
    )
} | {change.__name__: changed(change) for change in (tie, normalise_weights, add_hooks, vary_batch_norms, freeze)}
EXACT["dropout"] = lambda: Net(nn.Dropout(0.3), nn.InstanceNorm2d(8, track_running_stats=True))


@pytest.mark.parametrize("backward", FORMS)
@pytest.mark.parametrize("name", EXACT)
def test_matches_eager_bit_for_bit_with_a_smaller_last_batch(name, backward):
    assert_trains_like_eager(EXACT[name], batches=(4, 4, 3), backward=backward)


@pytest.mark.parametrize("cls", [OwnCheckpoints, ReentrantCheckpoints])
def test_a_model_with_its_own_checkpoints_matches_eager(cls):
    assert_trains_like_eager(lambda: cls(nn.Dropout(0.3)))


def test_a_gradient_hook_is_kept_or_refused():
    assert_trains_like_eager(GradientHook)
    with pytest.raises(gradckpt.GradckptError, match=r"(?s)gradient hook.*y\.register_hook"):
        gradckpt.compile(GradientHook(), (images(),), backward="autograd")


@pytest.mark.parametrize("backward", FORMS)
def test_keyword_inputs(backward):
    class Keywords(Net):
        def forward(self, x, bias=None, *, mask, style, gain=1.0):
            features = self.features(x + style).masked_fill(mask, 0) * gain
            return features if bias is None else features + bias

    def inputs(batch):
        style = torch.randn(batch, 3, 1, 1, requires_grad=True)
        return (images(batch),), {"style": style, "gain": 2 / batch, "mask": torch.rand(batch, 1, 8, 8) < 0.3}

    assert_trains_like_eager(Keywords, inputs, batches=(4, 4, 2), backward=backward)


def test_a_branch_on_the_batch_size_is_followed():
    class BatchOfOne(Net):
        def merge(self, x, block):
            return x + block(x) if len(x) > 1 else x - block(x)

    assert_trains_like_eager(BatchOfOne, batches=(4, 1, 4))


@pytest.mark.parametrize("backward", FORMS)
def test_tensors_that_forward_leaves_on_the_model_are_real_and_differentiable(backward, searches):
    class Stashing(Net):
        def forward(self, x):
            self.maps = []
            features = self.features(x)
            self.maps.append(features)
            self.penalty, self.last_shape = features.square().mean(), x.shape
            return self.head(features.mean((2, 3)))

    def loop(model):
        for batch in (4, 4, 4, 3):
            (model(images(batch)).sum() + model.penalty).backward()
            yield state_of(model, maps=model.maps, shape=torch.tensor(model.last_shape))

    assert_loops_match(Stashing, loop, backward=backward)
    assert len(searches) == 1


def test_under_a_default_device():
    class Sampling(Net):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0).rsample()

    with torch.device("cpu"):
        assert_trains_like_eager(lambda: Sampling(nn.BatchNorm2d(8, momentum=None)))


CALLS = 0


def count_in_a_global(self, x):
    global CALLS
    CALLS += 1
    return CALLS


def count_in_an_attribute(self, x):
    self.calls += 1
    return self.calls


REFUSED = {
    "changes the Python value `calls`": count_in_an_attribute,
    "changes the Python value `CALLS`": count_in_a_global,
    "changes the Python value `ticks`": lambda self, x: next(self.ticks),
    "changes the Python value `dice`": lambda self, x: self.dice.random(),
    "random module": lambda self, x: random.uniform(0, 1),
    "numpy.random": lambda self, x: numpy.random.rand(),
    "draws from time": lambda self, x: time.time() % 1,
    "private torch.Generator": lambda self, x: torch.rand(1, generator=self.generator),
    "reseeds": lambda self, x: torch.manual_seed(3) and torch.rand(1),
    "depends on a tensor's value": lambda self, x: 1 if x.mean() > 0 else 2,
    "depends on the size or value": lambda self, x: x[x > 0].mean(),
    "coordinates streams": lambda self, x: torch.Event("cpu").wait(torch.Stream("cpu")) or 1,
    "retain_grad": lambda self, x: x.retain_grad() or 1,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_graph_cannot_hold_is_refused_and_the_model_is_left_as_it_was(cause):
    class Unstable(Net):
        def merge(self, x, block):
            return x + REFUSED[cause](self, x) * block(x)

    model, x = Unstable(), images()
    model.calls, model.ticks, model.generator = 0, itertools.count(), torch.Generator()
    model.dice = numpy.random.default_rng(0)
    before = state_of(model), random.getstate()
    with pytest.raises(gradckpt.GradckptError, match=cause) as refusal:
        gradckpt.compile(model, (x,))
    assert "test_hazards.py:" in str(refusal.value)
    assert "hint:" in str(refusal.value)
    assert (model.calls, CALLS, random.getstate()) == (0, 0, before[1])
    torch.testing.assert_close(state_of(model), before[0], rtol=0, atol=0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.heads = Net(), nn.ModuleList([nn.Sequential(nn.Linear(5, 5), nn.ReLU())])

    def forward(self, x):
        scores = self.backbone(x)
        if scores.mean() > 0:
            scores = -scores
        return self.heads[0](scores)


def test_a_refusal_names_the_line_and_the_parts_that_would_compile():
    with pytest.raises(gradckpt.GradckptError) as refusal:
        gradckpt.compile(Detector(), (images(),))
    assert "if scores.mean() > 0:" in str(refusal.value)
    assert "would compile: backbone, heads.0." in str(refusal.value)
    one_liner = str(refusal.value).split("`")[-2]
    assert one_liner == "model.backbone = gradckpt.compile(model.backbone)"

    histories = []
    for line in ("", one_liner):
        torch.manual_seed(0)
        model = Detector()
        exec(line, {"model": model, "gradckpt": gradckpt})
        histories.append([step(model, images()) for _ in range(2)])
    assert isinstance(model.backbone, gradckpt.runtime.CheckpointedModule)
    torch.testing.assert_close(*histories, rtol=0, atol=0)
