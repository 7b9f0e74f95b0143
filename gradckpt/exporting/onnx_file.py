"""Write ONNX with torch's exporter, and run it in onnxruntime."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnx.external_data_helper import ExternalDataInfo
from onnxscript import ir

from gradckpt import __version__
from gradckpt.errors import GradckptError, origin_of
from gradckpt.exporting.inference import Inference, claim_name, path_in_model
from gradckpt.exporting.verify import Reference
from gradckpt.files import Recogniser, drafts_of

RUNTIME = "onnxruntime"
PRODUCER = "gradckpt"
# Protobuf stops at 2 GiB, which leaves 147 MB for the graph.
MOST_BYTES_INLINE = 2 * 10**9
_LARGEST_BATCH_TRIED = 256
_OPSET_HINT = "leave the opset out, or choose another from 18 up"


def targets_of(path: Path) -> dict[Path, Recogniser]:
    return {path: _is_our_model}


def write(reference: Reference, path: Path, opset: int | None) -> tuple[list[Path], float]:
    """Write and verify the model. Returns the files, and the largest difference from torch."""
    program = _translate(reference.inference, opset)
    _try_past_batch_limits(program, reference)
    model = program.model
    _name_values(model.graph, reference.inference.input_names, reference.output_names)
    _drop_source_traces(model)
    model.producer_name, model.producer_version = PRODUCER, __version__

    targets, sidecar = targets_of(path), None
    weights = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    if sum(weight.nbytes for weight in weights if weight is not None) > MOST_BYTES_INLINE:
        sidecar = f"{path.name}.data"
        targets[path.with_name(sidecar)] = _is_our_sidecar
    with drafts_of(targets) as (draft, *_):
        ir.save(model, draft, format="protobuf", external_data=sidecar)
        session = _open(draft, reference.inference.title)
        difference = reference.verify(RUNTIME, lambda feeds, names: [session.run(names, feed) for feed in feeds])
    return list(targets), difference


def _translate(inference: Inference, opset: int | None) -> torch.onnx.ONNXProgram:
    if opset is not None and not 1 <= opset <= onnx.defs.onnx_opset_version():
        raise GradckptError(f"there is no ONNX opset {opset}", hint=_OPSET_HINT)
    axes = tuple({0: "batch"} if batched else None for batched in inference.is_batched)
    try:
        with _quiet():
            program = torch.onnx.export(
                inference, inference.inputs_to_trace(), dynamic_shapes=(axes,), opset_version=opset, verbose=False
            )
    except Exception as error:
        raise _explained(error, inference.title, opset) from error
    assert program is not None
    # The exporter keeps its own opset when it cannot convert.
    if opset not in (None, reached := program.model.opset_imports[""]):
        raise GradckptError(
            f"{inference.title} cannot be exported at opset {opset}",
            detail=f"torch writes it at opset {reached}, and not all of its operators can be converted.",
            hint=_OPSET_HINT,
        )
    return program


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the exporter's warnings and graph dumps: the error or the verification says what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _explained(error: BaseException, title: str, opset: int | None) -> GradckptError:
    """The first cause of an exporter failure, without the pages of advice around it."""
    while error.__cause__ is not None:
        error = error.__cause__
    summary = str(error).strip().partition("\n")[0]
    return GradckptError(
        f"torch's ONNX exporter cannot export {title}" + (f" at opset {opset}" if opset else ""),
        origin=origin_of(error),
        detail=f"{type(error).__name__}: {summary}",
        hint="ONNX needs operators that it knows, and no Python branch on a tensor's values or on the batch size",
    )


def _try_past_batch_limits(program: torch.onnx.ONNXProgram, reference: Reference) -> None:
    """A branch on the batch size only narrows the range that the trace holds for, which ONNX then forgets."""
    assert program.exported_program is not None
    for symbol, bounds in program.exported_program.range_constraints.items():
        if str(symbol).startswith("s") and bounds.upper < _LARGEST_BATCH_TRIED:
            reference.add_trial(int(bounds.upper) + 1, fresh_values=True)


def _name_values(graph: ir.Graph, input_names: list[str], output_names: list[str]) -> None:
    """Name the inputs and outputs, and give weights their names in the model. Other values make way."""
    ends = dict(zip([*graph.inputs, *graph.outputs], [*input_names, *output_names], strict=True))
    weights = list(graph.initializers.values())
    results = [value for node in graph.all_nodes() for value in node.outputs if value.name]
    used = set(ends.values())
    graph.initializers.clear()
    for value in [*graph.inputs, *weights, *results]:
        value.name = ends.get(value) or claim_name(path_in_model(value.name or "") or "value", used)
    for weight in weights:
        graph.register_initializer(weight)


def _drop_source_traces(model: ir.Model) -> None:
    """The exporter annotates the graph with stack traces, which hold local paths."""
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        for annotated in (graph, *graph, *values):
            annotated.metadata_props.clear()


def _open(path: Path, title: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    try:
        onnx.checker.check_model(path, full_check=True)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise GradckptError(
            f"torch exported {title} to ONNX that onnx.checker or {RUNTIME} rejects",
            detail=str(error).strip(),
            hint=f"try another opset, or a newer {RUNTIME}",
        ) from error


def _is_our_model(path: Path) -> bool:
    # The producer's name follows the two bytes of the format's version.
    marker = onnx.ModelProto(producer_name=PRODUCER).SerializeToString()
    with path.open("rb") as file:
        return file.read(2 + len(marker))[2:] == marker


def _is_our_sidecar(path: Path) -> bool:
    model = path.with_suffix("")
    if not (model.is_file() and _is_our_model(model)):
        return False
    weights = onnx.load(model, format="protobuf", load_external_data=False).graph.initializer
    return any(ExternalDataInfo(weight).location == path.name for weight in weights)
