import gc
import os
import tempfile

import pytest
import torch


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="gradckpt-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault("GRADCKPT_CACHE_DIR", cache.name)
    # Shapes are small, and on a busy machine a second thread only waits.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # each compile ends with a collection, which need not go through every imported library


@pytest.fixture
def traces(monkeypatch):
    """A list that grows whenever a compiled module traces its model again."""
    from gradckpt.trace import trace_step

    found = []
    monkeypatch.setattr("gradckpt.specialise.trace_step", lambda *args: found.append(1) or trace_step(*args))
    return found


@pytest.fixture
def searches(monkeypatch):
    """A list that grows whenever the compiler searches for a plan."""
    from gradckpt.planner import Planner

    found, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *args: found.append(1) or plan(*args))
    return found
