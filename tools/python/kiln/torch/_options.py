"""The options of the wrapper and of the backend."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from kiln import _compiler
from kiln._cache import DEFAULT_BYTES
from kiln._errors import CompileError
from kiln._watcher import ProgressFunction

_OF_WINDOWS = ("window", "overlap", "blend", "mirror", "ensemble", "argmax", "padding", "padding_value")


@dataclass(frozen=True)
class Options:
    """See docs/pytorch.md."""

    threads: int | None = None
    cache_dir: _compiler.File | None = None
    cache_bytes: int = DEFAULT_BYTES
    trust_versions: bool = False
    progress: ProgressFunction | None = None
    window_size: Sequence[int] | None = None
    ensemble: Sequence[torch.nn.Module] = ()
    compiler: Mapping[str, Any] = field(default_factory=dict)
    """The keywords for kiln.compile."""

    def without_windows(self) -> "Options":
        kept = {name: value for name, value in self.compiler.items() if name not in _OF_WINDOWS}
        return replace(self, window_size=None, ensemble=(), compiler=kept)

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        own = {each.name for each in fields(Options)} - {"compiler"}
        of_files = {"model", "output", "input_shapes", "dims", "constants", "scan"}
        known = own | (set(inspect.signature(_compiler.compile).parameters) - of_files)
        if unknown := sorted(set(given) - known):
            raise CompileError(
                f"there is no option {unknown[0]!r}; the options are {', '.join(sorted(known))}"
            )
        if (given.get("window") is None) != (given.get("window_size") is None):
            raise CompileError("give both window and window_size, such as 'nnunet' and (128, 128, 128)")
        for name in _OF_WINDOWS:
            if given.get(name) and given.get("window") is None:
                raise CompileError(f"{name} works on windows; give window and window_size too")
        return Options(
            **{name: value for name, value in given.items() if name in own},
            compiler={name: value for name, value in given.items() if name not in own},
        )
