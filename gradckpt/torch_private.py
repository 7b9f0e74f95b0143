"""Every private torch API that gradckpt calls. A new torch release is checked against this file first."""

import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gradckpt.spec import Spec

__all__ = ["FakeTensor", "FakeTensorMode", "OpOverload", "SyncBatchNorm", "TorchDispatchMode"]

DATA_DEPENDENT_ERRORS = (DataDependentOutputException, DynamicOutputShapeException)
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__
GLOBAL_HOOK_TABLES: tuple[dict[int, Callable], ...] = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_backward_pre_hooks,
    torch.nn.modules.module._global_backward_hooks,
)
# What nn.Module keeps in an instance's __dict__: tables of tensors, children and hooks.
MODULE_TABLES = frozenset(vars(torch.nn.Module())) - {"training"}
CALL_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_TABLES = {"_parameters": "parameter", "_buffers": "buffer"}
# An RNN rebuilds these whenever its weights are other objects than last time.
SELF_REFRESHING_ATTRIBUTES = ("_flat_weights", "_flat_weight_refs")
WRAPPER_ATTRIBUTES = ("forward", "__class__", "_compiled_call_impl")
CHILD_TABLE = "_modules"
OVERRIDABLE_MODULE_METHODS = (
    *("train", "eval", "apply", "_apply", "to", "cuda", "cpu", "half", "float", "requires_grad_", "extra_repr"),
    *("state_dict", "load_state_dict", "_load_from_state_dict", "_save_to_state_dict"),
)

without_dispatch_modes = _disable_current_modes
without_autocast = torch._C._DisableAutocast
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
next_autograd_number = torch.autograd._get_sequence_nr
is_profiling = torch.autograd._profiler_enabled


@contextmanager
def isolated() -> Iterator[None]:
    """Sets aside the caller's dispatch modes and saved-tensor hooks, such as those of an enclosing checkpoint."""
    autograd, hooks = torch._C._autograd, []
    while pair := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    try:
        with without_dispatch_modes():
            yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version_of(value: Any) -> int:
    try:
        return value._version
    except (AttributeError, RuntimeError):  # no tensor, or an inference tensor
        return 0


def mark_as_parameter(fake: Any) -> None:
    """What nn.Parameter does to a tensor subclass."""
    fake._is_param = True


def function_of(context: Any) -> Any:
    """The autograd.Function that `context` belongs to."""
    return getattr(context, "_forward_cls", None)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def edge_of(tensor: Any) -> tuple[Any, int]:
    """Where autograd delivers the gradient of a tensor or a GradientEdge, as `next_functions` spells it."""
    return torch.autograd.graph._get_grad_fn_or_grad_acc(tensor), tensor.output_nr


def gradient_hook_tables(tensor: Any) -> list[dict[int, Callable]]:
    """The tables that hooks on `tensor` and on its node are in, or will be put in."""
    tables = []
    for register in (tensor.register_hook, tensor.grad_fn.register_prehook, tensor.grad_fn.register_hook):
        with register(id) as handle:
            tables.append(handle.hooks_dict_ref())
    return tables


def only_marks_time(hook: Any) -> bool:
    """Whether `hook` is one by which FSDP or a module tracker learns that backward has come, whatever the gradient."""
    if getattr(hook, "__module__", None) == "torch.autograd.graph":  # register_multi_grad_hook's wrapper
        hook = inspect.getclosurevars(hook).nonlocals.get("fn")
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith(("torch.distributed.", "torch.utils.module_tracker"))


def is_requested(edge: tuple[Any, int]) -> bool:
    """Whether `edge` may be among the `inputs` of the backward now running.

    The engine does not tell an input from a node on the way to one, so this reads the arguments of the call.
    """
    if torch.autograd._is_checkpoint_valid():  # it was given none
        return False
    calls = _engine_inputs(sys._getframe())[:1]
    if not calls:  # a device's nodes run on a thread of their own
        with without_collection():  # which can deadlock `_current_frames` before Python 3.11.9
            stacks = sys._current_frames()
        calls = [inputs for frame in stacks.values() for inputs in _engine_inputs(frame)]
    asked = (each for inputs in calls for each in inputs if getattr(each, "grad_fn", True))  # no output is a leaf
    return not calls or edge in map(edge_of, asked)


def _engine_inputs(frame: FrameType | None) -> list[Sequence]:
    found = []
    while frame:
        if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
            found.append(frame.f_locals["args"][3])
        frame = frame.f_back
    return found


@contextmanager
def without_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def running_autograd_number() -> int | None:
    """The number that the autograd node now running was given during forward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def running_backward() -> int | None:
    """A number that no other call of backward has."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the backward now running has run its last node, or at once if none is running."""
    if running_backward() is None:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def replacing_sync_batch_norm(function: type) -> AbstractContextManager:
    return mock.patch.object(torch.nn.modules.batchnorm, "sync_batch_norm", function)


def is_exporting() -> bool:
    """Under torch.compile, torch 2.11 takes the public function of this name to be always true."""
    return torch.compiler._is_exporting_flag


def distributions_validate() -> bool:
    return torch.distributions.Distribution._validate_args


def check_version(tensor: torch.Tensor, expected: int) -> None:
    if version_of(tensor) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.type()} {list(tensor.shape)}] is at version {version_of(tensor)}; expected version {expected}"
        )


def cudnn_flags() -> tuple[bool, bool, bool, bool]:
    """The last four arguments of `torch._convolution`, as `torch.convolution` would pass them now."""
    return (
        torch._C._get_cudnn_benchmark(),
        torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32",
    )


def precision_flags() -> tuple[str, ...]:
    pairs = [("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv")]
    return tuple(torch._C._get_fp32_precision_getter(*pair) for pair in pairs)


@contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Yields a list that ends up holding each allocation (positive) and release (negative), in bytes, in order.

    The legacy profiler is per thread and starts in microseconds, where Kineto is per process and slow to start.
    """
    from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

    changes: list[int] = []
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
        events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
        events.sort(key=lambda event: event.start_us())
        changes += [event.cpu_memory_usage() for event in events]


def call_on_fakes(function: Callable, examples: Sequence[torch.Tensor]) -> Any:
    with without_dispatch_modes(), torch.no_grad(), FakeTensorMode() as mode:
        return function(*(mode.from_tensor(example) for example in examples))


def compile_with_inductor(function: Callable, examples: Sequence[torch.Tensor]) -> Callable:
    """Compiles `function` for exactly these shapes. Unlike torch.compile, the result checks no guards."""
    import torch._inductor
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.ir import Loops, StorageBox
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    options = {
        "layout_optimization": False,
        "comprehensive_padding": False,
        "size_asserts": False,
        "cpp.threads": torch.get_num_threads(),  # which torch 2.11 leaves out of its cache's key
        "cpp_wrapper": False,  # it runs kernels while it compiles
        # A replay then rounds as the first pass did, however the two were grouped into kernels.
        "emulate_precision_casts": True,
        # What is read twice is computed twice, where Inductor would store a tensor that the plan has no room for.
        "realize_reads_threshold": 128,
        "realize_acc_reads_threshold": 128,
        "realize_opcount_threshold": 512,
    }

    def store_before_pooling(box: Any) -> None:
        """A norm and an activation are computed again for each place in a window. Windows of windows would explode."""
        if isinstance(box.data, Loops) and box.data.inner_fn_opcount().num_ops > 32:
            box.realize()

    with without_dispatch_modes(), torch.no_grad():
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            inputs: list[Any] = [Spec.of(example).empty() for example in examples]
            graph = make_fx(function)(*inputs)
        with (
            # Inductor caches a graph only in a context with a ShapeEnv, and only with its own table of decompositions.
            torch._guards.tracing(torch._guards.TracingContext(mode)),
            mock.patch.dict(select_decomp_table()) as decompositions,
            mock.patch.object(StorageBox, "realize_hint", store_before_pooling),
        ):
            # It scatters into float32 zeros. Without it the gradient is gathered, in one pass.
            decompositions.pop(torch.ops.aten.max_pool2d_with_indices_backward.default, None)
            return torch._inductor.compile(graph, inputs, options)


@contextmanager
def building_in_the_background() -> Iterator[None]:
    """Inductor waits for each graph's compiler processes in turn. Here it waits for all of them at the end."""
    from torch._inductor.async_compile import AsyncCompile

    wait, thread = AsyncCompile.wait, threading.current_thread()
    waiting: list[tuple] = []

    def defer(*args: Any) -> None:
        return waiting.append(args) if threading.current_thread() is thread else wait(*args)

    with mock.patch.object(AsyncCompile, "wait", defer):
        yield
    for args in waiting:
        wait(*args)


def inductor_backend(activation_memory_budget: float) -> Callable:
    """torch.compile's usual backend, with a memory budget of its own where torch has only a global one."""
    import torch._functorch.config
    from torch._inductor.compile_fx import compile_fx

    def backend(graph: torch.fx.GraphModule, examples: list) -> Any:
        with torch._functorch.config.patch(activation_memory_budget=activation_memory_budget):
            return compile_fx(graph, examples)

    return backend
