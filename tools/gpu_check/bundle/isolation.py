"""Runs jobs in worker processes, so that an illegal access, a crash or a hang ends only its own job."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

Record = dict[str, Any]

LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class Job:
    kind: str
    case: str
    name: str
    run: Callable[[], Iterator[Record]]
    """Each of its records has a "verdict"."""

    def record(self, result: Record) -> Record:
        return {"kind": self.kind, "case": self.case, "job": self.name} | result


def _serve(jobs: Sequence[Job], pipe: Connection) -> None:
    os.setsid()  # So that whatever a job starts can be ended with it.
    while True:
        job = jobs[pipe.recv()]
        try:
            for result in job.run():
                pipe.send(result)
            pipe.send(None)
        except Exception:
            pipe.send({"verdict": "FAILED", "message": traceback.format_exc()[-LONGEST_MESSAGE:]})
            return


class _Worker:
    """Takes one job after another, since a CUDA context is slow to make, until one of them fails."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(jobs, theirs))
        self._process.start()
        theirs.close()

    def receive(self) -> Record | None:
        """None ends a job that went well."""
        try:
            result: Record | None = self.pipe.recv()
        except EOFError:
            self._process.join(1)
            status = self._process.exitcode
            cause = "it held the GPU too long" if status == -signal.SIGALRM else f"status {status}"
            return {"verdict": "FAILED", "message": f"its process ended: {cause}"}
        return result

    def end(self) -> None:
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(5)


def run_jobs(jobs: Sequence[Job], processes: int, deadline: float) -> Iterator[Record]:
    """Starts them in order. Workers are forked, which spares them the imports, so the caller must start no
    CUDA and no threads."""
    waiting = deque(range(len(jobs)))
    busy: dict[_Worker, int] = {}
    idle: list[_Worker] = []
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < processes:
                worker = idle.pop() if idle else _Worker(jobs)
                busy[worker] = waiting.popleft()
                worker.pipe.send(busy[worker])
            ready = wait([worker.pipe for worker in busy], deadline - time.monotonic())
            for worker in [worker for worker in busy if worker.pipe in ready]:
                if (result := worker.receive()) is None:
                    idle.append(worker)
                    del busy[worker]
                    continue
                yield jobs[busy[worker]].record(result)
                if result["verdict"] == "FAILED":
                    worker.end()
                    del busy[worker]
    finally:
        for worker in (*busy, *idle):
            worker.end()
    for index in (*busy.values(), *waiting):
        yield jobs[index].record({"verdict": "LATE", "message": "the deadline came; see --minutes"})
