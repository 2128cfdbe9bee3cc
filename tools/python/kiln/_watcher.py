"""Lets Python's signal handlers, and a progress function, run in the middle of a module's run."""

import ctypes
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeAlias

from kiln import _abi

ProgressFunction: TypeAlias = Callable[[float], object]


@dataclass
class Watch:
    progress: ProgressFunction | None = None
    error: BaseException | None = None


def _answer_calls(watch: Watch) -> Generator[int, int, None]:
    """A pending KeyboardInterrupt is raised as soon as any Python code runs. A function would meet it before
    its `try`, where ctypes would swallow it; a generator resumes inside its own."""
    try:
        while True:
            address = yield 0
            if watch.progress is not None:
                watch.progress(_abi.Progress.from_address(address).fraction)
    except GeneratorExit:
        raise
    except BaseException as error:
        watch.error = error
    yield 1


class Watcher:
    """The options of a run. It serves any number of them, until one is stopped."""

    def __init__(self) -> None:
        self.watch = Watch()
        answers = _answer_calls(self.watch)
        next(answers)
        self.options = _abi.RunOptions(
            ctypes.sizeof(_abi.RunOptions), progress=_abi.ProgressCallback(answers.send)
        )
