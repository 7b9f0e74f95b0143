"""Runs a script with a "cuda" device on a machine that has none: `python dry_run.py SCRIPT [ARGUMENTS]`.

torch's CUDA dispatch and allocator, Inductor and Triton's compiler are the real ones, and so are layouts, memory and
the calls that are made. The libraries under them are `libraries.c`, whose kernels do nothing. So values are
meaningless, and gradckpt's comparisons of them are made to pass.

It needs Linux, gcc, and the CUDA 13 build of torch from PyPI.
"""

import ctypes
import os
import re
import runpy
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

PACKAGES = Path(find_spec("torch").origin).parents[1]
CUDA_HEADERS = PACKAGES / "nvidia/cu13/include"
# What is measured or tuned here must stay out of the real caches.
FOLDER = Path(os.environ.get("DRY_RUN_DIR") or Path(tempfile.gettempdir(), f"gradckpt-dry-run-{os.getuid()}"))
LIBRARY = FOLDER / "libcuda.so.1"


def build():
    libraries = [PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    wanted = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    names = re.findall(r"\b(?:__cuda|cuda|cudnn|cublas)[A-Z]\w+", wanted)
    driver = re.findall(r"CUDAAPI (cu\w+)", (CUDA_HEADERS / "cuda.h").read_text())
    names += [*driver, *(f"{name}_v2" for name in driver)]
    # The real ones tell the version, and describe errors.
    names = {name for name in names if not re.fullmatch(r"cudnnGet(Property|\w*Version)|cudaGetError\w+", name)}
    FOLDER.mkdir(mode=0o700, parents=True, exist_ok=True)
    (FOLDER / "rest.c").write_text("".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in names))
    headers = [f"-I{CUDA_HEADERS}", f"-I{PACKAGES}/triton/backends/nvidia/include"]
    sources = [Path(__file__).with_name("libraries.c"), FOLDER / "rest.c"]
    built = FOLDER / f"{os.getpid()}.so"  # another dry run may be using the last one
    subprocess.check_call(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY.name}", *headers, *sources, "-o", built])
    built.replace(LIBRARY)


def restart():
    environment = {
        "LD_PRELOAD": LIBRARY,
        "TRITON_LIBCUDA_PATH": FOLDER,
        "GRADCKPT_CACHE_DIR": FOLDER / "gradckpt",
        "TORCHINDUCTOR_CACHE_DIR": FOLDER / "inductor",
        "TRITON_CACHE_DIR": FOLDER / "triton",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # flash attention is torch's own, and so are its workspaces
    }
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | environment)


def use_cudnn_7():
    """torch gives bf16 to cuDNN only with version 8's interface on. Choosing and calling each read the switch once."""
    import torch

    x = torch.empty(8, 8, 1, 1, dtype=torch.bfloat16, device="cuda")
    torch._C._select_conv_backend(x, x, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "1"
    torch.conv2d(x, x)


def run():
    from device_time import convolution_workspace

    from gradckpt.measure.probe import same_bits
    from gradckpt.verify.fused import is_close

    # Their code is replaced, since other modules have imported them by name.
    same_bits.__code__ = is_close.__code__ = (lambda *_: True).__code__
    callback = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int, *[ctypes.POINTER(ctypes.c_int)] * 3)(
        lambda direction, x, weight, strides: convolution_workspace(direction, x[:4], weight[:4], strides[0])
    )
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "convolution_workspace")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    use_cudnn_7()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    # Autograd's device thread may still be letting go of the last backward, which aborts an orderly exit.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    if os.environ.get("LD_PRELOAD") == str(LIBRARY):
        run()
    else:
        build()
        restart()
