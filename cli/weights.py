"""Load --weights into a model, from files as training scripts save them, without unpickling code."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from gradckpt.errors import GradckptError

_NESTING_KEYS = ["state_dict", "model", "model_state_dict", "model_state", "net", "module"]
_WRAPPER_PREFIXES = ["module.", "model."]  # DDP; Lightning
_KEYS_LISTED = 20
_SAVE_HINT = "save the weights with torch.save(model.state_dict(), FILE), or as a .safetensors file"

# Plain data that scripts save beside the weights: their options, and scores as NumPy numbers.
_NUMPY_SCALAR: Any = np.float64().__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    _NUMPY_SCALAR,
    np.dtype,
    *(type(np.dtype(name)) for name in ["float32", "float64", "int32", "int64"]),
]


def load_weights(model: nn.Module, file: Path) -> None:
    expected = model.state_dict(keep_vars=True)
    saved = _without_wrappers(_unnested(_read(file), file), expected)
    misshapen = {
        key: f"{key}: {_describe(value)} in the file, {_describe(expected[key])} in the model"
        for key, value in saved.items()
        if _has_shape(expected.get(key)) and _describe(value) != _describe(expected[key])
    }
    # A state dict carries the layers' versions, which some need in order to load.
    state = model.state_dict()
    state.clear()
    state.update({key: value for key, value in saved.items() if key not in misshapen})
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise GradckptError(f"cannot load {file}", detail=str(error), hint=_SAVE_HINT) from error
    # safetensors keeps one name of a tied weight, and old files lack batch norm's counter.
    filled = {id(expected[key]) for key in saved if key in expected}
    missing = [key for key in missing if id(expected.get(key)) not in filled and "num_batches_tracked" not in key]
    faults = {"Missing": missing, "Of another shape": [*misshapen.values()], "Not in the model": unexpected}
    if any(faults.values()):
        raise GradckptError(
            f"the weights in {file} do not fit {type(model).__name__}",
            detail="\n".join(_listing(heading, keys) for heading, keys in faults.items() if keys),
            hint="build the model as it was trained: check MODEL and --arg",
        )


def _read(file: Path) -> object:
    if not file.is_file():
        raise GradckptError(f"there is no weights file {file}", hint="check the path after --weights")
    try:
        if file.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(file)
        with torch.serialization.safe_globals(_PLAIN_DATA):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        # torch's own messages advise turning weights_only off.
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            cause = f"{file} holds pickled code ({code[1]}), which gradckpt never loads"
        elif isinstance(error, PermissionError):
            cause = f"cannot read {file}: {error.strerror}"
        else:
            cause = f"{file} is cut short, or is not a file of torch or safetensors weights"
        raise GradckptError(cause, hint=_SAVE_HINT) from error


def _unnested(saved: object, file: Path) -> dict[str, Any]:
    if not isinstance(saved, Mapping):
        raise GradckptError(f"{file} holds a {type(saved).__name__}, not a state dict", hint=_SAVE_HINT)
    for key in _NESTING_KEYS:
        if isinstance(saved.get(key), Mapping) and _holds_tensors(saved[key]):
            return _unnested(saved[key], file)
    if not any(isinstance(value, torch.Tensor) for value in saved.values()):
        raise GradckptError(
            f"found no weights in {file}",
            detail=_listing("Its keys", list(saved)),
            hint=f"save them at the top level, or under one of {', '.join(_NESTING_KEYS)}",
        )
    return {str(key): value for key, value in saved.items()}


def _holds_tensors(saved: object) -> bool:
    return any(map(_holds_tensors, saved.values())) if isinstance(saved, Mapping) else isinstance(saved, torch.Tensor)


def _without_wrappers(saved: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Peel off as many prefixes as makes the most keys match: a model may have a real child named `module`."""
    # torch.compile adds its name at whatever depth it was applied.
    peeled = [{key if key in expected else key.replace("_orig_mod.", ""): value for key, value in saved.items()}]
    while prefix := next((p for p in _WRAPPER_PREFIXES if all(key.startswith(p) for key in peeled[-1])), None):
        peeled.append({key.removeprefix(prefix): value for key, value in peeled[-1].items()})
    return max(peeled, key=lambda state: len(state.keys() & expected.keys()))


def _has_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)


def _describe(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def _listing(heading: str, keys: list[Any]) -> str:
    more = [f"and {len(keys) - _KEYS_LISTED} more"] if len(keys) > _KEYS_LISTED else []
    return "\n  ".join([f"{heading} ({len(keys)}):", *map(str, keys[:_KEYS_LISTED]), *more])
