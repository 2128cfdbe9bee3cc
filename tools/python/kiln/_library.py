"""Loads a module's file into the process."""

import ctypes
import itertools
import os
import platform
import struct
from pathlib import Path
from typing import BinaryIO

from kiln import _abi
from kiln._errors import KilnError, UnavailableError

_ELF_HEADER = struct.Struct("<5s13xH12xQ16xH")  # Magic and class, machine, offset and number of segments.
_ELF_SEGMENT = struct.Struct("<I4xQ16xQ16x")  # Type, offset and size.
_ELF_MAGIC = b"\x7fELF\x02"
_LOADED_SEGMENT = 1
_MACHINES = {62: "x86_64", 183: "aarch64"}
_PAYLOAD_MAGIC = b"KILNMOD\n"

_loads = itertools.count()


def _check(file: BinaryIO, path: Path) -> None:
    """Loading a cut library ends in a signal, and loading a foreign one runs its code."""
    size = os.fstat(file.fileno()).st_size
    foreign = KilnError(
        f"{path}: this is not a shared Kiln module; kiln.compile makes one from an ONNX model"
    )

    def read(offset: int, count: int) -> bytes:
        if offset + count > size:
            raise KilnError(f"{path}: the module is cut short or damaged; copy or compile it again")
        file.seek(offset)
        return file.read(count)

    if file.read(len(_ELF_MAGIC)) != _ELF_MAGIC:
        raise foreign
    _, machine, table, count = _ELF_HEADER.unpack(read(0, _ELF_HEADER.size))
    payload = 0
    for kind, offset, length in _ELF_SEGMENT.iter_unpack(read(table, count * _ELF_SEGMENT.size)):
        read(offset + length, 0)
        if kind == _LOADED_SEGMENT:
            payload = offset
    if read(payload, len(_PAYLOAD_MAGIC)) != _PAYLOAD_MAGIC:
        raise foreign
    if _MACHINES.get(machine) != platform.machine():
        raise UnavailableError(
            f"{path}: the module is for {_MACHINES.get(machine)}, and this machine is {platform.machine()}"
        )


def _fresh_spelling(path: Path) -> str:
    """For a name that it has seen, the loader returns the old library, even if the file has been replaced."""
    detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_loads):b}")
    return f"{path.absolute().parent}/{detour}{path.name}"


class Library:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            _check(file, path)
        try:
            self._library = ctypes.CDLL(_fresh_spelling(path))
        except OSError as error:
            raise KilnError(f"cannot load the module: {error}") from error
        entry_point = self._library.kiln_module_api
        entry_point.restype = ctypes.POINTER(_abi.Api)
        table = entry_point(_abi.VERSION)
        if not table:
            self.unload()
            raise KilnError(f"{path}: the module does not serve ABI version {_abi.VERSION}; compile it again")
        self.api: _abi.Api = table.contents

    def unload(self) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._library._handle))
