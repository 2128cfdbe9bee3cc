"""Loads a module's file into the process."""

import ctypes
from pathlib import Path

from kiln import _abi
from kiln._errors import KilnError, UnavailableError
from kiln._payload import read_requirements
from kiln._system import system


def _require_this_machine(path: Path, triple: str) -> None:
    needed = "Windows" if "windows" in triple else "Linux"
    if needed != system.NAME:
        raise UnavailableError(
            f"{path}: the module is for {needed}, and this machine runs {system.NAME}; "
            f"compile it with --os {system.NAME.lower()}"
        )
    if (processor := triple.partition("-")[0]) != system.processor():
        raise UnavailableError(
            f"{path}: the module is for {processor}, and this machine is {system.processor()}"
        )


class Library:
    def __init__(self, path: Path) -> None:
        _require_this_machine(path, read_requirements(path).get("triple", ""))
        try:
            self._library = system.load_library(path)
        except OSError as error:
            raise KilnError(f"cannot load the module: {error}") from error
        if not hasattr(self._library, "kiln_module_api"):
            self.unload()
            raise KilnError(
                f"{path}: this is not a shared Kiln module, but a library that links a static one"
            )
        entry_point = self._library.kiln_module_api
        entry_point.restype = ctypes.POINTER(_abi.Api)
        table = entry_point(_abi.VERSION)
        if not table:
            self.unload()
            raise KilnError(f"{path}: the module does not serve ABI version {_abi.VERSION}; compile it again")
        self.api: _abi.Api = table.contents

    def unload(self) -> None:
        system.unload_library(self._library)
