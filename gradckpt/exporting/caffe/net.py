"""A Caffe net under construction, and the table of rules that add to it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor
from torch.fx import Node

from gradckpt.exporting.caffe.schema import LayerParameter
from gradckpt.exporting.inference import claim_name

Shape = tuple[int, ...]
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
# These only serve the layer that does an op's work, so they leave the module's name to that one.
_PLUMBING = ("Reshape", "Slice")


def rule(*op_names: str) -> Callable[[Rule], Rule]:
    """Register `function(net, *the op's arguments)` for aten ops of these names, in-place ones included.

    Tensors that depend on the input arrive as a `Blob`, the others as torch tensors. The function returns a blob
    with the result's elements in order, or a list of them, with None for a result that Caffe does not give.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_names, function))
        return function

    return register


class Inexpressible(Exception):
    """Stock Caffe cannot compute the current op. The message says why."""


@dataclass(frozen=True)
class Blob:
    """A tensor that depends on the input. A view of it costs nothing until a layer reads it."""

    name: str
    stored_shape: Shape
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def view(self, *shape: int) -> "Blob":
        rest = math.prod(self.shape) // abs(math.prod(shape) or 1)
        return replace(self, shape=tuple(rest if size == -1 else size for size in shape))

    def axis(self, dim: int) -> int:
        if dim % self.ndim == 0:
            raise Inexpressible("it works along the batch axis")
        return dim % self.ndim

    def resized(self, axis: int, size: int) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def around(self, axis: int) -> tuple[int, int, int]:
        """The count of elements before `axis`, along it and after it."""
        return math.prod(self.shape[:axis]), self.shape[axis], math.prod(self.shape[axis + 1 :])


def require_constant(*values: Any) -> None:
    if any(isinstance(value, Blob) for value in values):
        raise Inexpressible("its weights depend on the input")


class Net:
    """Layers in order. Each has a name of its own and writes a blob of that name, never in place."""

    node: Node  # the op being translated

    def __init__(self, batch: int, reserved_names: Sequence[str]) -> None:
        self.batch = batch
        self.layers: list[Any] = []
        self._names = set(reserved_names)
        self._reshapes: dict[Blob, str] = {}
        self._misfolded: set[str] = set()
        self._wanted_name = ""
        self._stem: str | None = None
        self._stem_is_free = True

    def begin(self, node: Node, name: str) -> None:
        """Name the next layers after `name`: itself, then `name/scale`, `name/relu`, ..."""
        self.node, self._wanted_name, self._stem, self._stem_is_free = node, name, None, True

    @property
    def result_shape(self) -> Shape:
        result = self.node.meta["val"]
        return tuple((result[0] if isinstance(result, list) else result).shape)

    def add(
        self,
        kind: str,
        *inputs: Blob,
        shape: Sequence[int] | None = None,
        weights: Sequence[Tensor | None] = (),
        **options: dict[str, Any],
    ) -> Blob:
        """Append a layer. Its result has the first input's shape, unless `shape` gives another."""
        # OpenCV folds these kinds into the layer before, in some cases wrongly. A Reshape keeps the two apart.
        folds = kind in ("BatchNorm", "Scale", "Power")
        bottoms = [self._stored(blob, reshape=folds and blob.name in self._misfolded) for blob in inputs]
        layer = self._append(kind, bottoms, options)
        if (kind == "Deconvolution" and layer.convolution_param.group > 1) or layer.power_param.HasField("power"):
            self._misfolded.add(layer.name)
        for weight in weights:
            if weight is not None:
                data = weight.detach().numpy().astype("<f4").tobytes()
                layer.blobs.add(data=data, shape={"dim": weight.shape})
        result_shape = tuple(shape or inputs[0].shape)
        return Blob(layer.name, result_shape, result_shape)

    def crop(self, blob: Blob, axis: int, start: int, stop: int) -> Blob:
        """`blob`, from `start` up to `stop` along `axis`."""
        if start >= stop:
            raise Inexpressible("its result is empty")
        points = [point for point in (start, stop) if 0 < point < blob.shape[axis]]
        if not points:
            return blob
        layer = self._append("Slice", [self._stored(blob)], {"slice_param": {"axis": axis, "slice_point": points}})
        offcuts = [claim_name(f"{layer.name}/offcut", self._names) for _ in points]
        layer.top[:] = [offcuts[0], layer.name, *offcuts[1:]] if start else [layer.name, *offcuts]
        shape = blob.resized(axis, stop - start)
        return Blob(layer.name, shape, shape)

    def add_input(self, name: str, declared_shape: Shape, shape: Shape) -> Blob:
        options = {"shape": [{"dim": declared_shape}]}
        self.layers.append(LayerParameter(name=name, type="Input", top=[name], input_param=options))
        return Blob(name, shape, shape)

    def add_output(self, name: str, blob: Blob) -> None:
        """A Reshape copies nothing, and gives any blob a name under which both runtimes return it."""
        options = self._reshape_options(blob)
        self.layers.append(LayerParameter(name=name, type="Reshape", bottom=[blob.name], top=[name], **options))

    def finish(self, output_names: Sequence[str]) -> list[Any]:
        """The layers that the outputs need. Caffe takes any blob that nothing reads for an output, so silence those."""
        needed = set(output_names)
        kept = []
        for layer in reversed(self.layers):
            if layer.type == "Input" or layer.name in needed:
                if unread := [top for top in layer.top if top not in needed]:
                    name = claim_name(f"{layer.name}/silence", self._names)
                    kept.append(LayerParameter(name=name, type="Silence", bottom=unread))
                kept.append(layer)
                needed.update(layer.bottom)
        return kept[::-1]

    def _stored(self, blob: Blob, reshape: bool = False) -> str:
        if blob.shape == blob.stored_shape and not reshape:
            return blob.name
        if blob not in self._reshapes:
            self._reshapes[blob] = self._append("Reshape", [blob.name], self._reshape_options(blob)).name
        return self._reshapes[blob]

    def _reshape_options(self, blob: Blob) -> dict[str, Any]:
        if not blob.shape or blob.shape[0] % self.batch:
            raise Inexpressible("the batch is not on its first axis")
        # 0 copies the input's size and -1 takes what is left, so the batch size stays free.
        first = 0 if blob.shape[0] == blob.stored_shape[0] else -1
        return {"reshape_param": {"shape": {"dim": [first, *blob.shape[1:]]}}}

    def _append(self, kind: str, bottoms: list[str], options: dict[str, Any]) -> Any:
        self._stem = self._stem or claim_name(self._wanted_name, self._names)
        if self._stem_is_free and kind not in _PLUMBING:
            name, self._stem_is_free = self._stem, False
        else:
            name = claim_name(f"{self._stem}/{kind.lower()}", self._names)
        self.layers.append(LayerParameter(name=name, type=kind, bottom=bottoms, top=[name], **options))
        return self.layers[-1]
