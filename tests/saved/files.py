"""Makes saved programs, takes their files apart, and puts them together again."""

import json
import zlib
from pathlib import Path

import torch
from torch.utils._pytree import tree_map

import slipstream
from saved.subjects import SUBJECTS

STORED = Path(__file__).parent / "version_1"
SMALL = ("policy", "recurrent", "mixture")
DIGITS = slice(45, 53)


def plain(result):
    """As a loaded program gives it."""
    return tree_map(lambda each: each, dict(result) if hasattr(result, "keys") else result)


def save_subject(name, path):
    """Gives the calls to check, each with eager's result from the state that was saved."""
    torch.manual_seed(0)
    model, recorded, checked = SUBJECTS[name]()
    compiled = slipstream.compile(model.eval(), fullgraph=True)
    with torch.no_grad():
        for args in recorded * 2:
            compiled(*args)
        slipstream.save(compiled, path)
        return [(args, plain(model(*args))) for args in checked]


def take_apart(content):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    metadata = header["__metadata__"]
    metadata["slipstream_program"] = json.loads(metadata["slipstream_program"])
    return header, content[end:]


def with_checksum(content):
    digits = f"{zlib.crc32(content[DIGITS.stop :]):08x}".encode()
    return content[: DIGITS.start] + digits + content[DIGITS.stop :]


def put_together(header, data):
    compact = lambda each: json.dumps(each, separators=(",", ":"))
    metadata = header["__metadata__"]
    metadata = metadata | {"slipstream_program": compact(metadata["slipstream_program"])}
    text = compact(header | {"__metadata__": metadata}).encode()
    text += b" " * (-len(text) % 8)
    return with_checksum(len(text).to_bytes(8, "little") + text + data)
