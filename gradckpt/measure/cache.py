"""Measurements kept between runs, one append-only file for each kind of machine."""

import contextlib
import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch

import gradckpt
from gradckpt import torch_private

_MOST_ENTRIES = 100_000


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]


def kernel_settings() -> tuple:
    """The switches that change which kernels torch picks, and so their workspaces and their rounding."""
    return (
        torch.get_num_threads(),
        torch.backends.mkldnn.enabled,
        torch_private.cudnn_flags(),
        torch_private.precision_flags(),
    )


def machine_key(device: torch.device) -> str:
    """Equal wherever measurements carry over."""
    if device.type == "cuda":
        hardware: list = [torch.cuda.get_device_name(device), torch.backends.cudnn.version()]
    else:
        hardware = [sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()]
    return digest(repr([str(torch.__version__), device.type, hardware, kernel_settings()]))


class Cache:
    """Each line is appended whole and carries a checksum, so a crash or a second writer costs only a remeasurement."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, str] = {}
        with contextlib.suppress(OSError):
            for line in path.read_text(errors="replace").splitlines()[-_MOST_ENTRIES:]:
                checksum, _, entry = line.partition(" ")
                if checksum == digest(entry):
                    key, _, value = entry.partition(" ")
                    self.entries[key] = value

    def get(self, key: str) -> Any:
        return json.loads(self.entries.get(digest(key), "null"))

    def put(self, key: str, value: Any) -> None:
        key = digest(key)
        self.entries[key] = json.dumps(value)
        if len(self.entries) > _MOST_ENTRIES:
            del self.entries[next(iter(self.entries))]
        entry = f"{key} {self.entries[key]}"
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(f"\n{digest(entry)} {entry}")


_open_cache = cache(Cache)
_for_this_process = cache(lambda machine: Cache(Path(os.devnull)))


def cache_for(device: torch.device) -> Cache:
    if device.type == "cuda" and torch.backends.cudnn.benchmark:
        # Each process races cuDNN's algorithms anew, and the winners' workspaces and rounding differ.
        return _for_this_process(machine_key(device))
    folder = os.environ.get("GRADCKPT_CACHE_DIR") or platformdirs.user_cache_dir("gradckpt")
    return _open_cache(Path(folder, f"{gradckpt.__version__}-{machine_key(device)}.ops"))
