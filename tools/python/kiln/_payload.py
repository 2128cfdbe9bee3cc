"""Reads a module's metadata from its file, as lib/module/module_file.cpp does, without running its code."""

import json
import mmap
import struct
from pathlib import Path
from typing import Any

from kiln._errors import KilnError

_SHARED_LIBRARY_MAGICS = (b"\x7fELF", b"MZ")
_MAGIC = b"KILNMOD\n"
# Of lib/runtime/format.h's Header.
_PREAMBLE = struct.Struct("<16xQQ")  # The position and the size of the metadata, which follows the header.
_WEIGHTS = struct.Struct("<312xQQ8xQ")  # Their position and size, and the size of their fingerprint.
_OLDEST_HEADER_BYTES, _OLDEST_WEIGHTS = 312, struct.Struct("<144xQQ")


def _find_payload(file: mmap.mmap) -> int | None:
    """The magic number alone may be a constant of some program. A payload's leads to its metadata."""
    start = -1
    while 0 <= (start := file.find(_MAGIC, start + 1)) <= len(file) - _PREAMBLE.size:
        header_bytes, _ = _PREAMBLE.unpack_from(file, start)
        if header_bytes >= _PREAMBLE.size and file[start + header_bytes : start + header_bytes + 1] == b"{":
            return start
    return None


def _payload_bytes(header: bytes) -> int:
    if len(header) == _OLDEST_HEADER_BYTES:
        return int(sum(_OLDEST_WEIGHTS.unpack_from(header)))
    position, count, fingerprint_bytes = _WEIGHTS.unpack_from(header)
    return int(position if fingerprint_bytes > 0 else position + count)


def read_requirements(path: Path) -> dict[str, Any]:
    """Loading a cut library ends in a signal, and loading a foreign one runs its code: both are refused."""
    foreign = f"{path}: this is not a shared Kiln module"
    remedy = "kiln.compile makes one from an ONNX model"
    damaged = KilnError(f"{path}: the module is cut short or damaged; copy or compile it again")
    with path.open("rb") as opened:
        if not opened.read(4).startswith(_SHARED_LIBRARY_MAGICS):
            raise KilnError(f"{foreign}; {remedy}")
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as file:
            if (start := _find_payload(file)) is None:
                raise KilnError(f"{foreign}, or it is cut short; {remedy}")
            header_bytes, metadata_bytes = _PREAMBLE.unpack_from(file, start)
            end = start + header_bytes
            try:
                if start + _payload_bytes(file[start:end]) > len(file):
                    raise damaged
                return dict(json.loads(file[end : end + metadata_bytes])["requirements"])
            except (struct.error, ValueError, KeyError) as error:
                raise damaged from error
