"""The parts of tools/gpu-check that need no PyTorch: what keeps a run going, and its tables."""

import os
import signal
import sys
import unittest

from workbench import SOURCE

sys.path.append(str(SOURCE / "tools/gpu_check/bundle"))

from isolation import LONGEST_MESSAGE, run_isolated
from report import tables_of


class Isolation(unittest.TestCase):
    def test_a_job_returns_its_record(self):
        self.assertEqual(run_isolated(lambda scratch: {"verdict": scratch.is_dir()}, 600), {"verdict": True})

    def test_a_crash_or_a_hang_ends_only_its_job(self):
        self.assertIn("status -9", run_isolated(lambda _: os.kill(os.getpid(), 9), 600)["message"])
        self.assertIn("did not finish", run_isolated(lambda _: signal.pause(), 0.1)["message"])

    def test_a_long_error_is_cut(self):
        result = run_isolated(lambda _: {}["x" * 10**6], 600)
        self.assertEqual((result["verdict"], len(result["message"])), ("FAILED", LONGEST_MESSAGE))


class Tables(unittest.TestCase):
    def test_compare_like_with_like_and_leave_out_wrong_answers(self):
        times = {"cuda fp32": 2, "pytorch fp32": 6, "pytorch tf32": 3, "cuda fp16": 1, "pytorch fp16": 4}
        results = [
            {"case": "net", "job": job, "ms": ms, "verdict": "WRONG" if job == "cuda fp16" else "ok"}
            for job, ms in times.items()
        ]
        for job, ms in [("kiln on 4", 10), ("onnxruntime on 4", 25)]:
            results.append({"case": "net", "job": job, "threads": 4, "ms": ms, "verdict": "ok"})
        tables = tables_of(results)
        self.assertIn("| net | 2.000 | 6.000 | 3.00 | 3.000 | 1.50 |  | 4.000 |  |", tables)
        self.assertIn("| net | 4 | 10.000 | 25.000 | 2.50 |", tables)
