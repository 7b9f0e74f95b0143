"""torch's own engines around a compiled module: two gloo processes, Lightning and Accelerate."""

import subprocess
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
from training import Net, assert_loops_match, images, loss_of, state_of

CHECKS = ("ddp", "fsdp", "sync_batch_norm")


def torchrun(script, *args):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    return subprocess.run([*launcher, script, *args], capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def workers():
    return torchrun(Path(__file__).with_name("distributed_worker.py"), *CHECKS)


@pytest.mark.parametrize("check", CHECKS)
def test_two_processes(check, workers):
    assert workers.stdout.count(f"{check} holds") == 2, workers.stderr[-6000:]


def test_the_torchrun_example():
    run = torchrun(Path(__file__).parents[1] / "examples" / "train_ddp.py", "--steps=2", "--batch=4", "--size=64")
    assert run.returncode == 0, run.stderr
    assert "step 1" in run.stdout


def batches():
    return torch.utils.data.DataLoader(images(10), batch_size=4)


def test_a_lightning_trainer(searches):
    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_of(self.model(batch))

        def validation_step(self, batch):
            self.log("loss", loss_of([self.model(batch).requires_grad_()]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def loop(model):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=2, accelerator="cpu", gradient_clip_val=1, **quiet).fit(
            Task(model), batches(), batches()
        )
        yield state_of(model)

    assert_loops_match(Net, loop)
    assert len(searches) == 1


def test_accelerate():
    def loop(model):
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), batches())
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model(batch)))
                optimizer.step()
                optimizer.zero_grad()
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        yield state_of(model, output=model(images()))

    assert_loops_match(Net, loop)
