"""`save` and `load`. docs/shipping.md describes the file."""

import ctypes
import json
import os
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from slipstream import _core
from slipstream._export import Program, span_of
from slipstream._signature import Json
from slipstream._stats import entries_of

cmake_prefix_path = str(Path(__file__).parent)
"""For `CMAKE_PREFIX_PATH`, so that `find_package(Slipstream)` finds the library for C and C++."""

_VERSION = 1
_OPENING = b'{"__metadata__":{"slipstream_crc32":"'
_ALIGNMENT = 64
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
    torch.complex128: "C128",
}


class NotCovered(RuntimeError):
    """A loaded program has no trace for a call. The message names the check, and its line."""


class Loaded:
    """A saved program. Call it as the original was called, from any number of threads."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._program = _core.load_program(os.fsencode(path))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _core.call_program(self._program, (args, kwargs), NotCovered)


def load(path: str | os.PathLike[str]) -> Loaded:
    """Opens what `save` wrote. It needs neither the model's source nor its libraries.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is damaged, is from a newer Slipstream, or is no saved program.
    """
    return Loaded(path)


def save(compiled: Callable[..., object], path: str | os.PathLike[str]) -> None:
    """Writes the traces that a compiled callable has so far, with its weights, as one file.

    Raises:
        TypeError: `compiled` is not something that `slipstream.compile` returned.
        ValueError: It has no trace, or one that needs Python. The message names the line.
    """
    # A module has one entry for `m(x)`, and then one for `m.forward(x)`.
    program = Program()
    traces = next(filter(None, map(program.json_of, entries_of(compiled))), None)
    if not traces:
        raise ValueError(
            "there is no trace to save. Call it first, in the state in which it is to be saved, "
            "and see slipstream.explain if its calls were not recorded"
        )
    tensors, weights = _stored(program.weights)
    described = {"weights": weights, "sites": list(program.sites), "traces": traces}
    path = Path(path)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        _write(draft, described, tensors)
        load(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _stored(
    named: Iterable[tuple[str, torch.Tensor]],
) -> tuple[dict[str, torch.Tensor], list[Json]]:
    """A weight that is not contiguous is stored as the line of memory that it lies in."""
    tensors: dict[str, torch.Tensor] = {}
    weights = []
    for name, weight in named:
        if name in tensors or not name.isprintable() or name.startswith("__"):
            name = f"tensor {len(tensors)}"
        own = weight.detach()
        tensors[name] = own if own.is_contiguous() else own.as_strided((span_of(own),), (1,))
        weights.append({"tensor": name, "sizes": list(own.shape), "strides": list(own.stride())})
    return tensors, weights


def _text(content: Json) -> str:
    return json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _blocks(program: Json, tensors: dict[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """The file, in order, with zeros for its checksum."""
    metadata = {"slipstream_crc32": "0" * 8, "slipstream_version": str(_VERSION)}
    header: Json = {"__metadata__": metadata | {"slipstream_program": _text(program)}}
    widest_first = sorted(tensors.items(), key=lambda each: -each[1].element_size())
    end = 0
    for name, tensor in widest_first:
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = _text(header).encode(errors="replace")
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in widest_first:
        if tensor.nbytes:
            yield memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _write(path: Path, program: Json, tensors: dict[str, torch.Tensor]) -> None:
    digits_at = 8 + len(_OPENING)
    with path.open("xb") as file:
        checksum = 0
        for block in _blocks(program, tensors):
            checksum = zlib.crc32(block if file.tell() else block[digits_at + 8 :], checksum)
            file.write(block)
        file.seek(digits_at)
        file.write(f"{checksum:08x}".encode())
        file.flush()
        os.fsync(file.fileno())
