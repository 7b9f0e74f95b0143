"""The --input option: `[NAME=]SHAPE[:TYPE[:COUNT]]`, and the limits on inputs."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gradckpt.errors import GradckptError
from gradckpt.units import format_bytes

MAX_INPUT_BYTES = 8 * 2**30
MAX_DIMENSIONS = 16

# torch's name for each type: bytes an element, and its other spellings.
_DTYPES = {
    "float32": (4, "f32 fp32 float"),
    "float64": (8, "f64 fp64 double"),
    "float16": (2, "f16 fp16 half"),
    "bfloat16": (2, "bf16"),
    "int64": (8, "i64 long int"),
    "int32": (4, "i32"),
    "int16": (2, "i16"),
    "int8": (1, "i8"),
    "uint8": (1, "u8"),
    "bool": (1, "b8"),
}
_DTYPE_BY_SPELLING = {spelling: name for name, (_, others) in _DTYPES.items() for spelling in [name, *others.split()]}
_SPEC = re.compile(r"(?:(?P<name>\w+)\s*=)?(?P<shape>[^:]+)(?::\s*(?P<dtype>[\w.]+)(?::\s*(?P<count>\d{1,18}))?)?")
_BRACKETED = re.compile(r"torch\.size\(\[(.*)\]\)|\((.*?),?\s*\)|(?P<dtype>\w*)\[(.*)\]")
_SEPARATOR = re.compile(r"\s*[x,*\N{MULTIPLICATION SIGN}]\s*|\s+")
_HINT = "write one --input for each input: 32x3x224x224, 8x128:int64 or mask=8x128:bool"


@dataclass(frozen=True)
class InputSpec:
    """A tensor to make up. Without a dtype it takes the model's; integers run from 0 to `count` - 1."""

    shape: tuple[int, ...]
    dtype: str = ""
    count: int | None = None
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> "InputSpec":
        match = _SPEC.fullmatch(text.strip())
        if not match:
            raise GradckptError(f"cannot read {text!r} as an input", hint=_HINT)
        sizes, spelling = match["shape"].strip().lower(), match["dtype"]
        if bracketed := _BRACKETED.fullmatch(sizes):
            sizes, spelling = bracketed[bracketed.lastindex or 0].strip(), spelling or bracketed["dtype"]
        shape, dtype = _parse_shape(sizes, text), _parse_dtype(spelling) if spelling else ""
        count = int(match["count"]) if match["count"] else None
        if count is not None and not ("int" in dtype and 0 < count <= _count_of_values(dtype)):
            raise GradckptError(
                f"input {text!r} cannot hold the integers below {count}", hint="for 0 to 999, write 8x128:int64:1000"
            )
        return cls(shape, dtype, count, match["name"] or "")

    def __str__(self) -> str:
        parts = ["x".join(map(str, self.shape)) or "()", self.dtype, str(self.count or "")]
        return (f"{self.name}=" if self.name else "") + ":".join(filter(None, parts))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype or "float32"][0]


def parse_inputs(texts: list[str]) -> tuple[InputSpec, ...]:
    specs = tuple(map(InputSpec.parse, texts))
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise GradckptError(f"input {repeated[0]} is given twice", hint="give each input once")
    check_input_bytes(sum(spec.bytes for spec in specs))
    return specs


def check_input_bytes(total: int) -> None:
    if total > MAX_INPUT_BYTES:
        raise GradckptError(
            f"the inputs come to more than the limit of {format_bytes(MAX_INPUT_BYTES)}",
            hint="check the shapes, or use a smaller batch",
        )


@contextmanager
def suggesting_integers(specs: tuple[InputSpec, ...]) -> Iterator[None]:
    """Add a hint where an embedding refuses an input that was given no type, and so is floating-point."""
    try:
        yield
    except GradckptError as error:
        if "'indices'" in error.cause and (untyped := [spec for spec in specs if not spec.dtype]):
            error.hint = f"give inputs of integers their type, as in --input {untyped[0]}:int64"
        raise


def _parse_shape(sizes: str, text: str) -> tuple[int, ...]:
    words = _SEPARATOR.split(sizes) if sizes else []
    for word in words:
        if not re.fullmatch(r"0*[1-9][0-9]{0,30}", word):
            raise GradckptError(f"cannot read {text!r} as an input: {word!r} is not a size of 1 or more", hint=_HINT)
    if len(words) > MAX_DIMENSIONS:
        raise GradckptError(f"an input has {len(words)} dimensions, over the limit of {MAX_DIMENSIONS}", hint=_HINT)
    return tuple(map(int, words))


def _parse_dtype(spelling: str) -> str:
    if dtype := _DTYPE_BY_SPELLING.get(spelling.lower().removeprefix("torch.")):
        return dtype
    raise GradckptError(f"{spelling!r} is not a type of input", hint=f"use one of {', '.join(_DTYPES)}")


def _count_of_values(dtype: str) -> int:
    return 2 ** (8 * _DTYPES[dtype][0] - dtype.startswith("int"))
