"""A dispatch mode that writes each aten op to a graph.

It sits below autograd and autocast, so it sees what eager's kernels would be asked to do: casts, in-place ops, and
the backward of custom Functions. Each node has, in its `meta`:

    val       the Spec of the result, or a list of them
    storage   a number shared by the tensors that alias each other (a list, for a list)
    origin    the user's line and module
    position  its place in the forward pass or, in backward, that of the op that it differentiates
    backward  whether it ran during backward
    no_grad   whether gradients were off
    workspace the memory that its kernel needs besides its arguments and results
    repoints  on an alias, the placeholder whose `.data` the model has set to that tensor
"""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from gradckpt import ops, torch_private
from gradckpt.errors import GradckptError, Origin, is_user_file
from gradckpt.measure.probe import Prober, leaves
from gradckpt.ops import aten
from gradckpt.runtime.primitives import cumulative_momentum, expect
from gradckpt.spec import Spec
from gradckpt.torch_private import FakeTensor, FakeTensorMode, OpOverload, TorchDispatchMode, storage_id

MAX_OPS = 100_000
# On made-up data these fail an assertion, which on CUDA cannot be caught.
_NEED_REAL_DATA = (aten.masked_scatter.default, aten.masked_scatter_.default, aten.repeat_interleave.Tensor)
_UNRECORDED = ("prim", "profiler")
# Between a caller and its op. The last two are there under a default device.
_DISPATCHERS = ("torch._", "torch.overrides", "torch.utils._device")


@dataclass(frozen=True)
class Source:
    """What a placeholder stands for."""

    kind: str  # input, parameter, buffer, attribute, constant, function or seed
    name: str


def draw() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _address(tensor: torch.Tensor) -> tuple:
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    return storage_id(tensor), *layout


class Recorder(TorchDispatchMode):
    def __init__(self, prober: Prober, module_paths: dict[int, str], outermost: FrameType, guesses: bool) -> None:
        super().__init__()
        self.guesses = guesses
        self.graph = Graph()
        self.prober = prober
        self.module_paths = module_paths
        self.outermost = outermost
        self.fake_mode = FakeTensorMode()
        self.in_backward = False
        self.values: dict[Node, Any] = {}
        self.fakes: dict[int, torch.Tensor] = {}  # by the id of the real tensor
        self._placeholders: dict[int, Node] = {}  # by the id of the fake tensor
        self._by_id: dict[int, tuple[torch.Tensor, tuple, Node]] = {}
        self._by_address: dict[tuple, Node] = {}
        self._storages: dict[int, tuple[int, Any]] = {}
        self._literals: dict[Node, torch.Tensor] = {}
        self._detached: list[tuple[Node, torch.Tensor, torch.Tensor]] = []
        self._momentum: Node | None = None
        self._paused = False

    def new_fake(self, spec: Spec) -> torch.Tensor:
        self._paused = True
        try:
            with self.fake_mode:
                return spec.empty()
        finally:
            self._paused = False

    def add_placeholder(self, source: Source, fake: torch.Tensor | None) -> Node:
        node = self.graph.placeholder("placeholder")
        node.meta.update(source=source, origin=Origin(), backward=self.in_backward)
        if fake is not None:
            self._bind(node, fake)
        return node

    def stand_in(self, real: torch.Tensor, source: Source) -> torch.Tensor:
        """The fake tensor that plays `real`."""
        if id(real) not in self.fakes:
            fake = self.new_fake(Spec.of(real)).requires_grad_(real.requires_grad)
            if isinstance(real, torch.nn.Parameter):
                torch_private.mark_as_parameter(fake)
            vars(fake).update({key: value for key, value in vars(real).items() if key not in vars(fake)})
            node = self.add_placeholder(source, fake)
            node.meta["leaf"] = fake
            if not real.is_leaf:
                # Autocast's cache and in-place ops both treat leaves differently.
                self._paused = True
                fake = fake.clone()
                self._paused = False
                self._bind(node, fake)
            self.fakes[id(real)], self.values[node] = fake, real
            self._placeholders[id(fake)] = node
        return self.fakes[id(real)]

    def expose_gradients(self) -> None:
        """For code that reads `.grad`: gives each parameter one that no op may use, and not a misleading None."""
        for fake in self.fakes.values():
            if isinstance(fake, torch.nn.Parameter) and fake.requires_grad and fake.grad is None:
                fake.grad = self.new_fake(Spec.of(fake))

    def node_of(self, tensor: torch.Tensor) -> Node:
        if not isinstance(tensor, FakeTensor):
            if tensor.requires_grad:
                raise self._refusal(
                    "the model uses a tensor that needs a gradient but is neither an input nor reachable from it",
                    "register it as a parameter, or pass it as an argument",
                )
            tensor = self.stand_in(tensor, Source("constant", "constant"))
        address = _address(tensor)
        known, placeholder = self._by_id.get(id(tensor)), self._placeholders.get(id(tensor))
        if placeholder and self.in_backward:
            placeholder.meta["saved"] = True  # itself, where a view would have stayed with the old memory
        if known and known[1] == address:
            return known[2]
        # Autograd unpacks saved tensors as new objects, and `.data = ...` points an old one elsewhere.
        if address not in self._by_address:
            raise self._refusal(
                "the model uses a tensor that cannot be traced, such as a parameter's .grad",
                "pass it as an argument, or copy it to a buffer in the training loop",
            )
        if not placeholder or self.in_backward:
            return self._by_address[address]
        # To go back to its first memory it needs the `.data` that was put aside, since the placeholder has moved on.
        put_aside = (node for node, _, data in self._detached if _address(data) == address)
        alias = self.add_call(aten.alias.default, (next(put_aside, self._by_address[address]),))
        alias.meta["repoints"], placeholder.meta["repointed"] = placeholder, True
        self._bind(alias, tensor)
        return alias

    def read_afresh(self, placeholder: Node) -> None:
        """Has backward read a repointed tensor as it is by then, since another call may have repointed it again."""
        real = self.values[placeholder]
        fake = self.fakes[id(real)]
        fake.data = self.new_fake(Spec.of(fake))
        node = self.add_placeholder(placeholder.meta["source"], fake)
        node.meta["afresh"] = True
        self.values[node] = real

    def mark_data_aliases(self) -> None:
        """Tells `weight.data` from `weight.detach()`, which reach us as one op, where it has been changed in place."""
        calls = (node for node in self.graph.nodes if node.op == "call_function")
        writes = {node: ops.written_arguments(node.target, node.args, node.kwargs) for node in calls}
        changed = {argument.meta["storage"] for written in writes.values() for argument in written}
        changed &= {node.meta["storage"] for node in self.values}
        for node, source, alias in self._detached:
            if node.meta["storage"] in changed:
                version = torch_private.version_of(alias)
                torch.autograd.graph.increment_version(source)
                node.meta["is_data"] = torch_private.version_of(alias) == version
        for node, written in writes.items():
            if through_data := {argument.meta["storage"] for argument in written if _is_from_data(argument)}:
                node.meta["through_data"] = through_data

    def origin(self) -> Origin:
        file, line, module = "", 0, None
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self.outermost and not (file and module):
            if module is None and frame.f_code is torch_private.MODULE_CALL_CODE:
                module = self.module_paths.get(id(frame.f_locals["self"]))
            elif not file and is_user_file(frame.f_code.co_filename):
                file, line = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return Origin(file, line, module or "")

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if self._paused or op.namespace in _UNRECORDED:
            return op(*args, **(kwargs or {}))
        # The watcher of Python state has no business in here, and would triple the time.
        watcher = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._record(op, args, kwargs or {})
        finally:
            sys.setprofile(watcher)

    def _record(self, op: OpOverload, args: tuple, kwargs: dict) -> Any:
        self._refuse_unsupported(op, args, kwargs)
        if op is aten.lift_fresh.default:
            return self._record_literal(args[0])
        args, kwargs = _blocking_if_to_host(op, args, kwargs)
        node_args, node_kwargs = _map_tensors((args, kwargs), self.node_of)
        if op is aten.as_strided.default and len(args) > 3 and not self.in_backward and self._is_input(node_args[0]):
            raise self._refusal("the model addresses an input by its storage offset", "use slicing or unfold")
        if op is aten._local_scalar_dense.default:
            return self._read_scalar(node_args[0])
        args, kwargs = _map_tensors((args, kwargs), lambda tensor: self.fakes.get(id(tensor), tensor))
        specs = _map_tensors((args, kwargs), Spec.of)
        try:
            with self.fake_mode:
                result = op(*args, **kwargs)
        except torch_private.DATA_DEPENDENT_ERRORS:
            raise self._data_dependence(f"the size or value that {ops.name_of(op)} returns") from None
        if result is not None and not any(isinstance(leaf, torch.Tensor) for leaf in leaves(result)):
            return result
        if self._momentum and ops.argument_names(op)[6:7] in [("momentum",), ("exponential_average_factor",)]:
            node_args, self._momentum = (*node_args[:6], self._momentum, *node_args[7:]), None
        node = self.add_call(op, node_args, node_kwargs)
        if ops.is_aten(op) and not op.is_view and not ops.has_tag(op, torch.Tag.inplace_view):
            result = self._as_the_kernel_returns(node, specs, result)
        self._bind(node, result)
        if op is aten.detach.default and not self.in_backward:
            self._detached.append((node, args[0], result))
        if ops.is_random(op, args, kwargs):
            node.meta["draw"] = draw()
        return result

    def _is_input(self, node: Node) -> bool:
        inputs = (each for each in self.values if each.meta["source"].kind == "input")
        return any(each.meta["storage"] == node.meta["storage"] for each in inputs)

    def add_call(self, target: Callable, args: tuple, kwargs: dict | None = None) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        number = torch_private.running_autograd_number() if self.in_backward else torch_private.next_autograd_number()
        node.meta.update(val=None, storage=None, origin=self.origin(), autograd=number, backward=self.in_backward)
        node.meta["no_grad"] = not torch.is_grad_enabled()
        return node

    def _as_the_kernel_returns(self, node: Node, specs: Any, result: Any) -> Any:
        """Eager chooses between a view and a copy by the layouts that it meets, so ours must be the real ones."""
        fakes = leaves(result)
        expected = [Spec.of(fake) if isinstance(fake, torch.Tensor) else None for fake in fakes]
        for index, fake in enumerate(fakes):
            if expected[index] and any(fake is earlier for earlier in fakes[:index]):
                fakes[index] = self.new_fake(Spec.of(fake))  # a shape function's shortcut
        if not any(expected) or node.target in _NEED_REAL_DATA:
            node.meta["workspace"] = 0
            return result
        try:
            measured = self.prober.measure(str(node.target), node.target, specs, expected)
        except GradckptError as error:
            error.origin = node.meta["origin"]
            raise
        node.meta["workspace"] = measured.workspace
        for index, (guess, real) in enumerate(zip(expected, measured.results or ())):
            if guess and real and guess != real and storage_id(fakes[index]) not in self._storages:
                fakes[index] = self.new_fake(real)
        return type(result)(fakes) if isinstance(result, list | tuple) else fakes[0]

    def _record_literal(self, literal: torch.Tensor) -> torch.Tensor:
        """`torch.tensor(...)` inside forward. Each call gets its own copy, which it may change."""
        copy = self._record(aten.clone.default, (literal,), {})
        self._literals[self.node_of(copy)] = literal
        return copy

    def _read_scalar(self, node: Node) -> Any:
        if node.target is aten._is_all_true.default and _called_from("torch.distributions"):
            self.add_call(expect, (node, f"invalid argument for a distribution at {self.origin().place}"))
            return True
        if _called_from("torch.nn.modules.batchnorm"):
            self._momentum = self.add_call(cumulative_momentum, (node,))
            return 1
        if node in self._literals and not node.users:
            return self._literals[node].item()
        if self.guesses:
            return False
        if _called_from("torch.nn.modules.transformer"):
            raise self._refusal(
                "the transformer inspects its mask's values to see whether it is causal",
                "pass is_causal=True or False (tgt_is_causal for a decoder) along with the mask",
            )
        raise self._data_dependence("a tensor's value")

    def _refuse_unsupported(self, op: OpOverload, args: tuple, kwargs: dict) -> None:
        if len(self.graph.nodes) > MAX_OPS:
            raise self._refusal(f"the step has more than {MAX_OPS:,} ops", "compile its repeated blocks one by one")
        if not isinstance(op, OpOverload) or "c10d" in op.namespace or op in _RESHAPES_STORAGE:
            raise self._refusal(f"{op} cannot be traced", "keep that call outside the compiled module")
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            raise self._refusal(
                "the model draws random numbers from a private torch.Generator",
                "draw them outside and pass them as an argument, or use torch's default generator",
            )

    def _bind(self, node: Node, result: Any) -> None:
        if isinstance(result, list | tuple):
            items = []
            for index, item in enumerate(result):
                items.append(self.graph.call_function(operator.getitem, (node, index)))
                items[-1].meta.update(node.meta, val=None, storage=None, workspace=0)
                self._bind(items[-1], item)
            node.meta.update({key: [item.meta[key] for item in items] for key in ("val", "storage")})
        elif isinstance(result, torch.Tensor):
            if result.layout != torch.strided:
                raise self._refusal(f"{result.layout} tensors are not supported", "keep that layer outside")
            address = _address(result)
            # Holding the tensor and its storage keeps their ids from being reused.
            storage, _ = self._storages.setdefault(address[0], (len(self._storages), result.untyped_storage()))
            node.meta.update(val=Spec.of(result), storage=storage)
            self._by_id[id(result)] = (result, address, node)
            self._by_address.setdefault(address, node)

    def _refusal(self, cause: str, hint: str) -> GradckptError:
        return GradckptError(cause, origin=self.origin(), hint=hint)

    def _data_dependence(self, what: str) -> GradckptError:
        return self._refusal(
            f"the model's Python code depends on {what}, which a graph cannot hold",
            "use torch.where or a mask of fixed size in its place",
        )


_RESHAPES_STORAGE = {
    getattr(packet, overload)
    for packet in (aten.resize_, aten.resize_as_, aten.set_)
    for overload in packet.overloads()
}


def _blocking_if_to_host(op: OpOverload, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """The call by which the model waits for such a copy is no op, and so will not be in the graph."""
    if op is aten.copy_.default and args[0].is_cpu:
        return args[:2], {}
    if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
        return args, {key: value for key, value in kwargs.items() if key != "non_blocking"}
    return args, kwargs


def _is_from_data(node: Node) -> bool:
    """Whether `node` is a tensor's `.data`, or a view of that."""
    storage = node.meta["storage"]
    while not node.meta.get("is_data"):
        parents = [parent for parent in node.all_input_nodes if storage in leaves(parent.meta["storage"])]
        if not parents:
            return False
        node = parents[0]
    return True


def _map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    return map_aggregate(value, lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def _called_from(package: str) -> bool:
    """Whether the Python code that called the op now being recorded belongs to `package`."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    while frame and frame.f_globals["__name__"].startswith((__name__, *_DISPATCHERS)):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"].startswith(package)
