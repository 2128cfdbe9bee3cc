"""Runs a job in a process of its own, so that an illegal access, a crash or a hang ends only that job."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Record = dict[str, Any]
# Takes a folder for its files, and returns a record with a "verdict".
Job = Callable[[Path], Record]

LONGEST_MESSAGE = 2000


def _serve(job: Job, scratch: Path, pipe: Connection) -> None:
    os.setsid()  # So that whatever the job starts can be ended with it.
    try:
        pipe.send(job(scratch))
    except Exception:
        pipe.send({"verdict": "FAILED", "message": traceback.format_exc()[-LONGEST_MESSAGE:]})


def run_isolated(job: Job, seconds: float) -> Record:
    """The process is forked, which spares it the imports. So the caller must start no CUDA and no threads."""
    context = multiprocessing.get_context("fork")
    results, pipe = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch, results:
        process = context.Process(target=_serve, args=(job, Path(scratch), pipe))
        process.start()
        pipe.close()
        try:
            if not results.poll(seconds):
                return {"verdict": "FAILED", "message": f"it did not finish in {seconds:.0f} s"}
            record: Record = results.recv()
            return record
        except EOFError:
            process.join(1)
            return {"verdict": "FAILED", "message": f"its process ended with status {process.exitcode}"}
        finally:
            assert process.pid is not None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join(5)
