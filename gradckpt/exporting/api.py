"""`gradckpt.export`: choose the format by the file's name, then write and verify it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from gradckpt.errors import GradckptError
from gradckpt.exporting import caffe_files, onnx_file
from gradckpt.exporting.inference import Inference, set_up_for_inference
from gradckpt.exporting.verify import Reference
from gradckpt.files import check_writable
from gradckpt.runtime import original_of
from gradckpt.units import format_bytes

DEFAULT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Exported:
    """What an export wrote, and how closely it matched torch."""

    files: list[Path]
    inputs: list[str]
    outputs: list[str]
    runtime: str
    batch_sizes: list[int]
    difference: float

    def __str__(self) -> str:
        sizes = " and ".join(map(str, self.batch_sizes))
        files = ", ".join(f"{file} ({format_bytes(file.stat().st_size)})" for file in self.files)
        return (
            f"Inputs    {', '.join(self.inputs)}\n"
            f"Outputs   {', '.join(self.outputs)}\n"
            f"Verified  in {self.runtime} at batch sizes {sizes} (largest relative difference {self.difference:.1e})\n"
            f"Wrote     {files}"
        )


def export(
    module: nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    opset: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Exported:
    """Write the inference graph and weights of `module`, compiled or not, for another runtime.

    `path` ends in .onnx, or in .prototxt for Caffe, which also writes a .caffemodel. `args` (a tuple, or
    one tensor) and `kwargs` are an example input, batch first. The result is run against `module` in eval
    mode, and may differ by `tolerance` times an output's largest value. On a `GradckptError` no file has
    changed; `module` is always left as it was.
    """
    path = Path(path).expanduser()
    check_request(path, opset, tolerance)
    model = _unwrapped(module)
    with set_up_for_inference(model):
        inference = Inference(model, tuple(args) if isinstance(args, tuple | list) else (args,), kwargs or {})
        reference = Reference(inference, tolerance)
        if _is_onnx(path):
            runtime, (files, difference) = onnx_file.RUNTIME, onnx_file.write(reference, path, opset)
        else:
            runtime, (files, difference) = caffe_files.RUNTIME, caffe_files.write(reference, path)
    batch_sizes = sorted(trial.batch for trial in reference.trials)
    return Exported(files, inference.input_names, reference.output_names, runtime, batch_sizes, difference)


def check_request(path: Path, opset: int | None, tolerance: float) -> None:
    """Refuse what no model could make right, before any slow work."""
    if not 0 <= tolerance < 1:
        raise GradckptError(f"the tolerance must be at least 0 and below 1, not {tolerance}", hint="try 1e-3")
    if _is_onnx(path):
        check_writable(onnx_file.targets_of(path))
    elif path.suffix.lower() not in (".prototxt", ".caffemodel"):
        raise GradckptError(
            f"cannot tell the format from the name {path}", hint="end it in .onnx for ONNX, or in .prototxt for Caffe"
        )
    elif opset is not None:
        raise GradckptError("Caffe has no opsets", hint="leave the opset out, or export to a .onnx file")
    else:
        check_writable(caffe_files.targets_of(path))
        caffe_files.require_opencv()


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _unwrapped(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise GradckptError(
            f"export takes an nn.Module, not a {type(module).__name__}", hint="call export(module, args, path)"
        )
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        module = module.module
    return original_of(module)
