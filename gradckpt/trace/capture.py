"""Runs the model's own Python once, on fake tensors, and gathers the graph and all that it assumes."""

import bisect
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from gradckpt import ops, torch_private
from gradckpt.errors import GradckptError, Origin, origin_of
from gradckpt.measure.probe import Estimator, Prober
from gradckpt.nested import Flattened, name_tensors
from gradckpt.ops import aten
from gradckpt.runtime.binding import Binding, autocast_state, describe_tensors, refuse_if_shared, user_hooks
from gradckpt.runtime.lineage import find_parents
from gradckpt.runtime.module import running_originals
from gradckpt.runtime.sync_batch_norm import Traceable
from gradckpt.spec import Spec
from gradckpt.trace.effects import Dice, Store, build_backward_guard, build_guard, find_stores
from gradckpt.trace.functions import FunctionCall
from gradckpt.trace.holders import is_plain
from gradckpt.trace.observer import Observer
from gradckpt.trace.recorder import Recorder, Source
from gradckpt.trace.state import Watcher


@dataclass
class Trace:
    """The graph's output node has two arguments: the list of outputs, and {placeholder: its gradient} as pairs."""

    model: torch.nn.Module
    call: Flattened  # (args, kwargs)
    graph: Graph
    values: dict[Node, Any]  # for each of the input_vars, in order
    seeds: dict[int, Node]  # the incoming gradient of each output that has one
    sources: dict[int, Source]  # by the id of each real tensor that the model could reach
    written: set[int]  # the ids of those that the step changes in place
    stores: list[Store]
    binding: Binding
    watcher: Watcher
    function_calls: list[FunctionCall]
    gradient_hook: Origin | None
    prober: Prober
    autocast: tuple[torch.dtype | None, ...] = field(default_factory=autocast_state)

    @property
    def device(self) -> torch.device:
        return self.prober.device

    @property
    def needs_gradients(self) -> bool:
        return bool(self.graph.output_node().args[1])

    def refuse_without_gradients(self) -> None:
        if not self.needs_gradients:
            raise GradckptError(
                f"no output of {type(self.model).__name__} needs a gradient, so there is no training step",
                hint="unfreeze a parameter, or pass an input that requires a gradient",
            )


def trace_step(
    model: torch.nn.Module,
    args: Sequence,
    kwargs: dict | None = None,
    prober: Callable[[torch.device], Prober] = Prober,
) -> Trace:
    """Traces forward and backward, under the caller's autocast."""
    with torch.inference_mode(False), torch.enable_grad():
        return _Tracer(model, args, kwargs or {}, prober).run()


def trace_inference(model: torch.nn.Module, args: Sequence, kwargs: dict | None = None) -> Trace:
    """Traces forward alone, and runs no op for real: layouts are as torch predicts them."""
    with torch.inference_mode(False), torch.no_grad():
        return _Tracer(model, args, kwargs or {}, Estimator).run()


def survey_calls(model: torch.nn.Module, args: Sequence, kwargs: dict | None) -> dict[torch.nn.Module, Flattened]:
    """The fake arguments of each submodule's first call, as far as forward gets with every value taken as 0."""
    calls: dict[torch.nn.Module, Flattened] = {}
    with suppress(GradckptError), torch.enable_grad():
        _Tracer(model, args, kwargs or {}, Estimator, calls).run()
    return calls


def _set_data(position: int, known: list[Any], value: torch.Tensor) -> None:
    known[position].data = value


class _Tracer:
    def __init__(
        self, model: torch.nn.Module, args: Sequence, kwargs: dict, prober: Callable, survey: dict | None = None
    ) -> None:
        self.survey = survey
        self.model, self.call = model, Flattened((tuple(args), kwargs))
        self.device = _device_of([*self.call.tensors, *model.parameters(), *model.buffers()])
        self.prober = prober(self.device)
        _refuse_opaque_modules(model, self.device)

    def run(self) -> Trace:
        paths = {id(module): path for path, module in self.model.named_modules()}
        self.recorder = Recorder(self.prober, paths, sys._getframe(), guesses=self.survey is not None)
        dice = Dice(self.device)
        with torch_private.isolated(), _only_user_hooks(), running_originals():
            for kind, tensors in [("parameter", self.model.named_parameters()), ("buffer", self.model.named_buffers())]:
                for name, tensor in tensors:
                    self._stand_in(tensor, Source(kind, name))
            names = name_tensors(_named_arguments(self.model, *self.call.value))
            fakes = [self._stand_in(tensor, Source("input", names[id(tensor)])) for tensor in self.call.tensors]
            self.watcher = Watcher(self.model, self._stand_in)
            try:
                for table in torch_private.GLOBAL_HOOK_TABLES:
                    self.watcher.follow(tuple(table.values()), "hooks")
                self.watcher.follow((*self.call.shared.values(), *self.call.types), "arguments")
                self.observer = Observer(self.recorder, self.watcher, self.survey)
                self._record(fakes)
                dice.refuse_if_thrown(self.recorder.graph)
            except (GradckptError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise GradckptError(
                    f"tracing the model raised {type(error).__name__}: {error}",
                    origin=origin_of(error),
                    hint="check that the model runs on these inputs; if it does, that line needs real data",
                ) from error
            finally:
                self.watcher.settle_caches()
                self.watcher.restore()
                dice.restore()
                torch.clear_autocast_cache()
                torch_private.FakeTensorMode.cache_clear()
        trace = self._assemble()
        # Without these cycles the caller's batch is let go with the trace, not when the collector next runs.
        del self.recorder.outermost, self.watcher.stand_in
        return trace

    def _stand_in(self, tensor: torch.Tensor, source: Source) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise GradckptError(f"`{source.name}` is not initialised yet", hint="run the model once on a small input")
        if not is_plain(tensor):
            raise GradckptError(
                f"`{source.name}` is a {type(tensor).__name__} ({tensor.layout}), and only plain tensors are supported",
                hint="with FSDP, compile the model or each block first, then call fully_shard on the compiled module",
            )
        return self.recorder.stand_in(tensor, source)

    def _record(self, fakes: list[torch.Tensor]) -> None:
        recorder = self.recorder
        args, kwargs = self.call.rebuild(fakes)
        given = Flattened((args, kwargs))
        with torch_private.replacing_sync_batch_norm(Traceable), recorder, self.observer.observing():
            result = self.model.forward(*args, **kwargs)
        after = Flattened((args, kwargs))
        if after.structure != given.structure or list(map(id, after.tensors)) != list(map(id, given.tensors)):
            raise GradckptError(
                "the model changes a list, dict or other object that it is given as an argument",
                hint="have forward work on a copy, and return it",
            )
        self.overwritten = self.watcher.changed_cells()
        self.stores = find_stores(self.watcher)
        self._store_changed_tensors()
        self.results = Flattened((result, *(store.value for store in self.stores)))
        known = set(map(id, recorder.fakes.values()))
        fresh = (t for t in self.results.tensors if isinstance(t, torch_private.FakeTensor) and id(t) not in known)
        made = [*fresh, *(value for value, _ in self.written_back)]
        self.output_fakes = made
        self.outputs = [recorder.node_of(tensor) for tensor in made]
        for node in self.repointed:
            recorder.read_afresh(node)
        self._record_backward()
        _mark_recomputed_state(recorder)
        recorder.mark_data_aliases()
        # In eager the new value of an input is that very tensor.
        eager = {id(value): recorder.fakes[id(real)] for value, real in self.written_back}
        self.parents = find_parents([eager.get(id(tensor), tensor) for tensor in made])

    def _store_changed_tensors(self) -> None:
        """`buffer.data = ...`, and in-place changes to an input whose history autograd must rewrite."""
        recorder = self.recorder
        written = written_storages(recorder.graph)
        self.tensor_stores: list[tuple[Store, Any]] = []
        self.written_back: list[tuple[torch.Tensor, Any]] = []
        self.repointed: dict[Node, int] = {}  # with its new storage
        for node, real in list(recorder.values.items()):
            fake = recorder.fakes[id(real)]
            if fake.requires_grad != real.requires_grad and real.is_leaf and fake.is_leaf:
                raise GradckptError(
                    f"the model changes requires_grad of `{node.meta['source'].name}` during forward",
                    origin=self.watcher.read_at.get("requires_grad_") or self.watcher.written_at.get("requires_grad"),
                    hint="set it in the training loop, before the call",
                )
            has_history = not (fake if node.meta["source"].kind == "input" else real).is_leaf
            if (storage := recorder.node_of(fake).meta["storage"]) != node.meta["storage"]:
                node.meta["rebound"], self.repointed[node] = True, storage
                with recorder:
                    store = Store(node.meta["source"].name, fake.detach(), _set_data)  # type: ignore[arg-type]
                self.stores.append(store)
                self.tensor_stores.append((store, real))
            elif Spec.of(fake) != node.meta["val"]:
                raise GradckptError(
                    f"the model reshapes `{node.meta['source'].name}` in place",
                    hint="use the op without the trailing underscore",
                )
            elif has_history and node.meta["storage"] in written:
                with recorder:
                    self.written_back.append((fake.view_as(fake), real))
                _work_on_a_copy(node)

    def _record_backward(self) -> None:
        recorder = self.recorder
        self.seeds: dict[int, Node] = {}
        self.gradients: dict[Node, torch.Tensor] = {}
        recorder.in_backward = True
        outputs, seeds = [], []
        for index, fake in enumerate(self.output_fakes):
            if fake.requires_grad:
                outputs.append(fake)
                seeds.append(recorder.new_fake(Spec.of(fake).for_gradient()))
                self.seeds[index] = recorder.add_placeholder(Source("seed", "grad_output"), seeds[-1])
        if not outputs:
            return
        leaves = {
            node: leaf for node in recorder.values if (leaf := node.meta.get("leaf")) is not None and leaf.requires_grad
        }
        before = {(id(cell.holder), cell.key) for cell in self.overwritten}
        lengths = [len(holder.content) for holder in self.watcher.resized_lists()]
        with ExitStack() as stack:
            for node, leaf in leaves.items():
                leaf.grad = None
                # A hook left in place would tie the whole trace into a cycle that Python cannot collect.
                stack.enter_context(leaf.register_hook(partial(self._note_gradient, node)))
            # On one thread, so that the observer sees backward too.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            with torch_private.without_autocast(), recorder, self.observer.observing():
                torch.autograd.backward(outputs, seeds)
        changed = [cell.path for cell in self.watcher.changed_cells() if (id(cell.holder), cell.key) not in before]
        if [len(holder.content) for holder in self.watcher.resized_lists()] != lengths:
            changed += [holder.path for holder in self.watcher.resized_lists()]
        if changed:
            raise GradckptError(
                f"the model's backward changes the Python value `{changed[0]}`, which a graph cannot hold",
                origin=self.observer.gradient_hook,
                hint="register that hook on a parameter, or on a module that holds the compiled one",
            )

    def _note_gradient(self, node: Node, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            # A reentrant checkpoint delivers a shared weight's gradient in parts.
            self.gradients[node] = self.gradients[node] + gradient if node in self.gradients else gradient
            node.meta["gradient"] = self.recorder.node_of(self.gradients[node])

    def _assemble(self) -> Trace:
        recorder, graph = self.recorder, self.recorder.graph
        gradients = [(node, node.meta.pop("gradient")) for node in self.gradients]
        graph.output(self.outputs).args = (self.outputs, gradients)
        for call in self.observer.calls:
            call.settle()
        kept = {node for call in self.observer.calls for node in call.inputs}
        kept |= {node for node in recorder.values if node.meta.get("repointed")}
        order = {node: index for index, node in enumerate(graph.nodes)}
        _assign_positions(graph)
        used = [node for node in recorder.values if node.users or node in kept]
        used.sort(key=lambda node: min((order[user] for user in node.users), default=0))
        for node in recorder.values:
            node.meta.pop("leaf", None)
        values = {node: recorder.values[node] for node in used}
        written = written_storages(graph)
        changed = {id(real): node for node, real in recorder.values.items() if node.meta["storage"] in written}
        return Trace(
            model=self.model,
            call=self.call,
            graph=graph,
            values=values,
            seeds=self.seeds,
            sources={id(real): node.meta["source"] for node, real in recorder.values.items()},
            written={*changed, *(id(real) for _, real in self.written_back)},
            stores=self.stores,
            binding=self._bind(values, changed),
            watcher=self.watcher,
            function_calls=self.observer.calls,
            gradient_hook=self.observer.gradient_hook,
            prober=self.prober,
        )

    def _bind(self, values: dict[Node, Any], changed: dict[int, Node]) -> Binding:
        recorder = self.recorder
        real_of = {id(recorder.fakes[id(real)]): real for real in recorder.values.values()}
        made = {id(fake): index for index, fake in enumerate(self.output_fakes)}
        returned = [real_of.get(id(tensor), tensor) for tensor in self.results.tensors]
        guard, slots = build_guard(self.watcher, self.overwritten, set(map(id, [*values.values(), *returned])))
        gathered = self.call.tensors + slots.read()
        places = {id(tensor): index for index, tensor in enumerate(gathered)}
        needed = [*values.values(), *returned, *(real for _, real in self.tensor_stores)]
        constants = list({id(t): t for t in needed if id(t) not in places and id(t) not in made}.values())
        places |= {id(tensor): len(gathered) + index for index, tensor in enumerate(constants)}
        for store, real in self.tensor_stores:
            store.apply = partial(store.apply, places[id(real)])  # type: ignore[arg-type]
        functions = [call.bound for call in self.observer.calls if call.is_differentiable]
        variables = [places[id(real)] for real in values.values()]
        variables += range(len(gathered) + len(constants), len(gathered) + len(constants) + len(functions))
        for constant in constants:
            if id(constant) in changed:
                raise GradckptError("the model changes a tensor that it reaches indirectly", hint="make it a buffer")
        constants += functions
        _refuse_shared_memory(gathered, changed)
        first_output = len(gathered) + len(constants)
        computed_from = _read_storages(node for node in recorder.graph.nodes if not node.meta.get("backward"))
        return Binding(
            guard=guard,
            backward_guard=build_backward_guard(self.watcher, self.overwritten),
            slots=slots,
            constants=constants,
            description=describe_tensors(gathered, len(self.call.tensors)),
            input_vars=variables,
            written_inputs=[index for index, tensor in enumerate(self.call.tensors) if id(tensor) in changed],
            # Without the fakes, which would keep the traced autograd graph alive.
            results=Flattened(self.results.rebuild(torch.empty(0) for _ in returned)),
            result_sources=[first_output + made[id(t)] if id(t) in made else places[id(t)] for t in returned],
            stores=[store.apply for store in self.stores],
            parents=self.parents,
            written_back={made[id(value)]: places[id(real)] for value, real in self.written_back},
            repointed=[places[id(recorder.values[n])] for n, new in self.repointed.items() if new in computed_from],
        )


def _read_storages(nodes: Iterable[Node]) -> set[int]:
    readers = (node for node in nodes if isinstance(node.target, ops.OpOverload) and not node.target.is_view)
    return {argument.meta["storage"] for node in readers for argument in node.all_input_nodes}


def _mark_recomputed_state(recorder: Recorder) -> None:
    """What the model's own checkpoints read again. Only they run ops with gradients on during backward."""
    again = (node for node in recorder.graph.nodes if node.meta["backward"] and not node.meta.get("no_grad"))
    storages = _read_storages(again)
    for node in recorder.values:
        node.meta["recomputed"] = node.meta["storage"] in storages


def written_storages(graph: Graph) -> set[int]:
    calls = (node for node in graph.nodes if node.op == "call_function")
    return {arg.meta["storage"] for node in calls for arg in ops.written_arguments(node.target, node.args, node.kwargs)}


def _assign_positions(graph: Graph) -> None:
    """Autograd numbers its nodes during forward and runs them from the highest down."""
    numbers: list[int] = []
    position = sys.maxsize
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        number = node.meta.pop("autograd")
        if not node.meta["backward"]:
            node.meta["position"] = len(numbers)
            numbers.append(number)
        else:
            differentiated = len(numbers) if number is None else bisect.bisect_right(numbers, number)
            position = node.meta["position"] = min(position, differentiated, len(numbers) - 1)


def _refuse_shared_memory(tensors: list[torch.Tensor], changed: dict[int, Node]) -> None:
    by_storage: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(torch_private.storage_id(tensor), []).append(tensor)
    for group in by_storage.values():
        for tensor in group:
            if id(tensor) in changed:
                refuse_if_shared(tensor, group, f"`{changed[id(tensor)].meta['source'].name}`")


def _work_on_a_copy(placeholder: Node) -> None:
    first = min(placeholder.users)
    with placeholder.graph.inserting_before(first):
        copy = placeholder.graph.call_function(aten.clone.default, (placeholder,))
    copy.meta.update(first.meta, val=placeholder.meta["val"], storage=placeholder.meta["storage"], workspace=0)
    copy.meta["no_grad"] = False
    placeholder.replace_all_uses_with(copy, lambda user: user is not copy)
    placeholder.meta["rebound"] = True
    placeholder.meta["storage"] = -1 - placeholder.meta["storage"]


def _refuse_opaque_modules(model: torch.nn.Module, device: torch.device) -> None:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            cause, hint = "is TorchScript, whose state cannot be watched", "use the module that it was scripted from"
        elif isinstance(module, torch.nn.RNNBase) and device.type == "cuda" and torch.backends.cudnn.enabled:
            cause, hint = "is a cuDNN RNN, which cannot be traced", "compile the layers around it"
        else:
            continue
        raise GradckptError(f"`{path or type(model).__name__}` {cause}", hint=hint)


def _named_arguments(model: torch.nn.Module, args: tuple, kwargs: dict) -> dict[str, Any]:
    try:
        return inspect.signature(model.forward).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise GradckptError(
            f"{type(model).__name__}.forward does not take these inputs: {error}",
            hint="give one example for each argument of forward",
        ) from None


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"} or {torch.device("cpu")}
    device = devices.pop()
    if devices or device.type not in ("cpu", "cuda"):
        raise GradckptError(
            f"the model and its inputs are on {', '.join(sorted(map(str, {device, *devices})))}",
            hint="gradckpt plans for the CPU or for one CUDA device; compile each device's part separately",
        )
    return device


@contextmanager
def _only_user_hooks() -> Iterator[None]:
    saved = [dict(table) for table in torch_private.GLOBAL_HOOK_TABLES]

    def fill(contents: list[dict]) -> None:
        for table, content in zip(torch_private.GLOBAL_HOOK_TABLES, contents):
            table.clear()
            table.update(content)

    fill([user_hooks(table) for table in saved])
    try:
        yield
    finally:
        fill(saved)
