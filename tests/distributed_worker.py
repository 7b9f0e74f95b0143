"""Run by test_distributed.py in two processes. Each check compares with the same engine around the eager model."""

import contextlib
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import FORMS, Net, assert_loops_match, descend, images, loss_of, state_of, step

import gradckpt


class WithFeatures(Net):
    def forward(self, x):
        pooled = self.features(x).mean((2, 3))
        return self.head(pooled), pooled


def own_data():
    torch.manual_seed(10 + dist.get_rank())


def check_ddp():
    def loop(model):
        own_data()
        parallel, events = DistributedDataParallel(model, bucket_cap_mb=0.001), []
        parallel.register_comm_hook(
            None, lambda state, bucket: events.append("bucket") or allreduce_hook(state, bucket)
        )
        model.blocks[0][0].weight.register_hook(lambda grad: events.append("first block"))
        for index in range(3):
            with parallel.no_sync():
                loss_of(parallel(images())).backward()
            events.clear()
            # The last batch is smaller in one process only.
            yield step(parallel, images(3 if index == 2 and dist.get_rank() else 4))
        assert "bucket" in events[: events.index("first block")]

    for backward in FORMS:
        assert_loops_match(lambda: Net(nn.Dropout(0.2)), loop, backward=backward)


def check_fsdp():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def train(model):
        own_data()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            loss_of(model(images())).backward()
            yield {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
            optimizer.step()
            optimizer.zero_grad()

    def by_block(compile_block):
        torch.manual_seed(0)
        model = Net()
        for index, block in enumerate(model.blocks):
            model.blocks[index] = fully_shard(compile_block(block), mesh=mesh)
        return list(train(fully_shard(model, mesh=mesh)))

    for backward in FORMS:
        assert_loops_match(Net, lambda model: train(fully_shard(model, mesh=mesh)), backward=backward)
        compiled = by_block(lambda block, form=backward: gradckpt.compile(block, budget="min", backward=form))
        torch.testing.assert_close(compiled, by_block(lambda block: block), rtol=0, atol=0)

    # FSDP hooks every output, which is no request for the gradient of one that feeds another.
    assert_loops_match(WithFeatures, lambda model: train(fully_shard(model, mesh=mesh)))

    inside = gradckpt.compile(Net(), (images(),))
    fully_shard(inside.blocks[0], mesh=mesh)
    with contextlib.suppress(gradckpt.GradckptError):
        inside(images())
        raise AssertionError("shards inside a compiled module were not refused")


def teach_the_cpu_sync_batch_norm(library):
    """torch has these five kernels for GPUs only."""

    def spread(vector):
        return vector.view(-1, 1, 1)

    def statistics(x, eps):
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        return mean, (variance + eps).rsqrt()

    def gather(x, means, invstds, running_mean, running_var, momentum, eps, counts):
        shares = (counts / counts.sum()).unsqueeze(1)
        mean = (means * shares).sum(0)
        variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
        return mean, (variance + eps).rsqrt()

    def reduce(grad, x, mean, invstd, *_):
        total, centred = grad.sum((0, 2, 3)), (grad * (x - spread(mean))).sum((0, 2, 3))
        return total, centred, centred * invstd, total.clone()

    def backward(grad, x, mean, invstd, weight, total, centred, counts):
        slope = spread(invstd**2 * centred / counts.sum())
        return (grad - spread(total / counts.sum()) - (x - spread(mean)) * slope) * spread(invstd * weight)

    library.impl("batch_norm_stats", statistics, "CPU")
    library.impl("batch_norm_gather_stats_with_counts", gather, "CPU")
    library.impl(
        "batch_norm_elemt",
        lambda x, w, b, mean, invstd, eps: (x - spread(mean)) * spread(invstd * w) + spread(b),
        "CPU",
    )
    library.impl("batch_norm_backward_reduce", reduce, "CPU")
    library.impl("batch_norm_backward_elemt", backward, "CPU")


def check_sync_batch_norm():
    def loop(model):
        own_data()
        for batch in (32, 32 - dist.get_rank()):
            with (
                mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
                mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces,
            ):
                loss_of(model(images(batch, 16))).backward()
            yield state_of(model, collectives=torch.tensor([gathers.call_count, reduces.call_count]))
            descend(model)

    def build():
        return nn.SyncBatchNorm.convert_sync_batchnorm(Net(depth=6))

    def accelerator_name():
        return "cpu" if sys._getframe(1).f_globals["__name__"].endswith("batchnorm") else "privateuseone"

    teach_the_cpu_sync_batch_norm(library := torch.library.Library("aten", "IMPL"))
    with mock.patch.object(torch._C, "_get_privateuse1_backend_name", accelerator_name):
        assert_loops_match(build, loop, lambda: ((images(32, 16),), {}), backward="autograd")
        fast = assert_loops_match(build, loop, lambda: ((images(32, 16),), {}))
    assert "batch_norm_elemt" in gradckpt.runtime.module.source_of(type(fast))
    del library


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        globals()[f"check_{name}"]()
        print(f"{name} holds in process {dist.get_rank()}", flush=True)
    dist.destroy_process_group()
