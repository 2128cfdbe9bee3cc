"""The parts of tools/gpu-check that need no PyTorch: what keeps a run going, and its tables."""

import os
import signal
import sys
import time
import unittest
from pathlib import Path

from workbench import SOURCE, Workbench

sys.path.append(str(SOURCE / "tools/gpu_check/bundle"))

from isolation import LONGEST_MESSAGE, Job, run_jobs
from report import tables_of
from workspace import Workspace


def results_of(*actions, processes=1, seconds=600):
    def job(index, action):
        return Job("check", "case", str(index), lambda: iter([{"verdict": "ok", "value": action()}]))

    jobs = [job(index, action) for index, action in enumerate(actions)]
    return sorted(run_jobs(jobs, processes, time.monotonic() + seconds), key=lambda result: result["job"])


class Isolation(Workbench):
    def test_a_worker_serves_until_a_job_fails(self):
        first, second, crash, third = results_of(
            os.getpid, os.getpid, lambda: os.kill(os.getpid(), 9), os.getpid
        )
        self.assertEqual(first["value"], second["value"])
        self.assertEqual((crash["verdict"], third["verdict"]), ("FAILED", "ok"))
        self.assertIn("status -9", crash["message"])
        self.assertNotIn(third["value"], (first["value"], os.getpid()))

    def test_jobs_that_miss_the_deadline_say_so(self):
        self.assertEqual(
            [each["verdict"] for each in results_of(signal.pause, int, seconds=0.1)], ["LATE"] * 2
        )

    def test_a_long_error_is_cut(self):
        (result,) = results_of(lambda: {}["x" * 10**6])
        self.assertEqual((result["verdict"], len(result["message"])), ("FAILED", LONGEST_MESSAGE))

    def test_a_hang_on_the_gpu_lets_the_others_have_it(self):
        def turn(action, seconds):
            with Workspace(Path(), seconds).gpu(alone=True):
                return action()

        hung, other = results_of(lambda: turn(signal.pause, 1), lambda: turn(int, 600), processes=2)
        self.assertIn("held the GPU too long", hung["message"])
        self.assertEqual(other["verdict"], "ok")

    def test_jobs_share_what_one_of_them_made(self):
        def maker():
            return (
                Workspace(Path(), 1).once("made", lambda path: path.write_text(str(os.getpid()))).read_text()
            )

        self.assertEqual(len({result["value"] for result in results_of(*[maker] * 4, processes=4)}), 1)


class Tables(unittest.TestCase):
    def test_compare_like_with_like_and_leave_out_wrong_answers(self):
        times = {"cuda fp32": 2, "pytorch fp32": 6, "pytorch tf32": 5, "pytorch fused tf32": 3}
        times |= {"torch.compile fp32": 4, "cuda fp16": 1, "pytorch fp16": 4}
        results = [
            {"case": "net", "job": job, "ms": ms, "verdict": "WRONG" if job == "cuda fp16" else "ok"}
            for job, ms in times.items()
        ]
        for job, ms in [("kiln on 4", 10), ("onnxruntime on 4", 25)]:
            results.append({"case": "net", "job": job, "threads": 4, "ms": ms, "verdict": "ok"})
        tables = tables_of(results)
        self.assertIn("| net | fp32 | fp32 | 2.000 | 6.000 | 3.00 | 4.000 | 2.00 |", tables)
        self.assertIn("| net | fp32 | tf32 | 2.000 | 3.000 | 1.50 |  |  |", tables)
        self.assertIn("| net | fp16 | fp16 |  | 4.000 |  |  |  |", tables)
        self.assertIn("| net | 4 | 10.000 | 25.000 | 2.50 |", tables)
