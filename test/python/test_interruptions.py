"""Runs that meet a signal, a fork or a progress function."""

import os
import signal
import threading
from typing import Any

import numpy as np
from workbench import Workbench, noise, parse

import kiln

LOOP = """(int64 n, float[4] x) => (float[4] y) {
    y = Loop <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] u) {
        d = Identity(c)  u = Neg(v) }> (n, , x) }"""


def trips(count: int) -> dict[str, Any]:
    return {"n": np.int64(count), "x": np.float32([1, 2, 3, 4])}


class Interruptions(Workbench):
    def test_ctrl_c_stops_a_run_and_leaves_the_module_usable(self) -> None:
        signal.signal(
            signal.SIGINT, signal.default_int_handler
        )  # A test in the background starts without it.
        module = kiln.load(kiln.compile(parse(LOOP), "loop.so"))
        for _ in range(2):
            with self.assertRaises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                module.run(trips(2**60))
            self.assertEqual(module.run(trips(3))["y"].tolist(), [-1, -2, -3, -4])

    def test_progress_is_told_within_one_kernel_and_can_stop_it(self) -> None:
        # A pool that would take minutes.
        model = parse(
            "(float[1, 1, h, w] x) => (float[1, 1, ?, ?] y) { y = MaxPool<kernel_shape = [64, 64]>(x) }"
        )
        kiln.compile(model, "pool.so")
        for threads in (1, 2):
            module, fractions = kiln.load("pool.so", threads=threads), []

            def stop_soon(fraction: float, fractions: list[float] = fractions) -> None:
                fractions.append(fraction)
                if len(fractions) == 2:
                    raise InterruptedError

            self.assertRaises(
                InterruptedError, module.run, {"x": noise(1, 1, 3000, 3000)}, progress=stop_soon
            )
            self.assertTrue(0 <= fractions[0] < fractions[1] < 1, fractions)
            x = noise(1, 1, 70, 64)
            self.assertEqual(module.run({"x": x})["y"][0, 0, 6, 0], x[0, 0, 6:].max())

    def test_a_child_forked_during_another_threads_run_can_run(self) -> None:
        module = kiln.load(kiln.compile(parse(LOOP), "loop.so"), threads=2)
        binding, is_running, is_done = module.bind(trips(2)), threading.Event(), threading.Event()

        def watch(_: float) -> None:
            is_running.set()
            if is_done.is_set():
                raise InterruptedError

        def serve() -> None:
            self.assertRaises(InterruptedError, module.run, trips(2**60), progress=watch)

        server = threading.Thread(target=serve)
        server.start()
        is_running.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            is_right = module.run(trips(1))["y"][0] == -1 and binding.run()["y"][0] == 1
            module.close()
            os._exit(0 if is_right else 1)
        status = os.waitpid(child, 0)[1]
        is_done.set()
        server.join()
        self.assertEqual(status, 0)
