"""`--window` against ONNX Runtime in a plain loop. test/pytorch holds it against the packages themselves."""

import itertools
import json
import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from workbench import BUILD, Workbench, contents, noise, parse

import kiln


def network(window, channels=2, classes=3, width=8, seed=0, batch=1, tail="Identity"):
    """The norm makes each logit depend on where its window lies."""
    sizes, ones = ", ".join(map(str, window)), [1] * len(window)
    return parse(
        f"""(float[{batch}, {channels}, {sizes}] ct) => (float[{batch}, {classes}, {sizes}] scores) {{
            a = Conv<pads = {ones * 2}>(ct, w)  b = InstanceNormalization(a, scale, shift)  c = Relu(b)
            d = Conv(c, head, bias)  scores = {tail}(d) }}""",
        w=noise(width, channels, *[3] * len(window), seed=seed),
        scale=noise(width, seed=seed + 1),
        shift=noise(width, seed=seed + 2),
        head=noise(classes, width, *ones, seed=seed + 3),
        bias=noise(classes, seed=seed + 4),
    )


def monai_logits(models, window, volume, overlap=0.25, gaussian=False, mirror=()):
    sessions = [onnxruntime.InferenceSession(model.SerializeToString()) for model in models]
    missing = [max(size - extent, 0) for size, extent in zip(window, volume.shape[2:], strict=True)]
    padded = np.pad(volume, [(0, 0), (0, 0), *((n // 2, n - n // 2) for n in missing)])
    starts, weight = [], np.ones(())
    for size, extent in zip(window, padded.shape[2:], strict=True):
        starts.append([*range(0, extent - size, int(size * (1 - overlap))), extent - size])
        bell = np.exp(-32 * ((np.arange(size) - (size - 1) / 2) / size) ** 2)
        weight = np.multiply.outer(weight, bell if gaussian else np.ones(size))
    weight = np.maximum(weight, 1e-3)
    flips = [
        [2 + a for a in axes] for n in range(len(mirror) + 1) for axes in itertools.combinations(mirror, n)
    ]
    classes = sessions[0].get_outputs()[0].shape[1]
    sums, total = np.zeros((len(volume), classes, *padded.shape[2:])), np.zeros(padded[:, :1].shape)
    for sample, corner in itertools.product(range(len(volume)), itertools.product(*starts)):
        box = (slice(sample, sample + 1), slice(None), *map(slice, corner, np.add(corner, window)))
        for session, axes in itertools.product(sessions, flips):
            sums[box] += weight * np.flip(session.run(None, {"ct": np.flip(padded[box], axes)})[0], axes)
            total[box] += weight
    inside = (slice(n // 2, n // 2 + extent) for n, extent in zip(missing, volume.shape[2:], strict=True))
    return (sums / total)[(..., *inside)]


def error(actual, expected):
    np.testing.assert_equal(actual.shape, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


class Results(Workbench):
    def test_any_axis_may_be_the_long_or_the_thin_one(self):
        window = (8, 6, 16)
        model = network(window, batch="n")
        options = {"window": "monai", "overlap": 0.5, "blend": "gaussian"}
        logits = kiln.load(kiln.compile(model, "logits.so", **options))
        labels = kiln.load(kiln.compile(model, "labels.so", argmax=True, **options))
        self.assertEqual(
            logits.inputs, (kiln.Port("ct", "float32", ("batch", 2, "depth", "height", "width"), False),)
        )
        self.assertEqual(
            labels.outputs, (kiln.Port("scores", "uint8", ("batch", "depth", "height", "width"), False),)
        )
        for batch, *shape in [
            (1, 37, 9, 20),
            (2, 9, 29, 17),
            (1, 11, 7, 75),
            (1, *window),
            (3, 3, 20, 5),
            (1, 1, 1, 1),
        ]:
            with self.subTest(shape=shape):
                volume = noise(batch, 2, *shape)
                expected = monai_logits([model], window, volume, 0.5, gaussian=True)
                self.assertLess(error(logits.run({"ct": volume})["scores"], expected), 1e-5)
                self.assertGreaterEqual(
                    np.mean(labels.run({"ct": volume})["scores"] == expected.argmax(1)), 0.9999
                )

    def test_mirrors_and_ensembles_on_every_target(self):
        window, volume = (8, 12), noise(1, 2, 19, 14)
        models = [network(window), network(window, width=20, seed=10, tail="Softmax<axis = 1>")]
        expected = monai_logits(models, window, volume, mirror=(0, 1))
        onnx.save(models[0], "a.onnx")
        onnx.save(models[1], "b.onnx")
        np.save("ct.npy", volume)
        sim = BUILD / "cuda-sim"
        cuda = "--target cuda --arch sm_80"
        for flags in ("", "-O0", "--plain-weights", "--target opencl", "--target adreno", cuda):
            with self.subTest(flags=flags):
                if flags == cuda and not sim.is_dir():
                    self.skipTest("the CUDA test driver needs cuda.h; run tools/bootstrap")
                command = f"kiln compile a.onnx --window monai --mirror 0,1 --ensemble b.onnx {flags} -o m.so"
                run = f"LD_LIBRARY_PATH={sim} kiln run m.so --input ct=ct.npy -o y.npy"
                self.shell(f"{command} && {run}")
                self.assertLess(error(np.load("y.npy"), expected), 1e-5)
                self.shell(f"{command} --argmax && {run}")
                np.testing.assert_array_equal(np.load("y.npy"), expected.argmax(1))

    def test_sums_keep_their_bits_at_a_lower_precision(self):
        window, volume = (64, 64), noise(1, 16, 100, 70)
        models = [network(window, channels=16, classes=16, width=32, seed=seed) for seed in (0, 10)]
        onnx.save(models[0], "a.onnx")
        onnx.save(models[1], "b.onnx")
        expected = monai_logits(models, window, volume)
        for target in ("cpu", "opencl"):
            command = (
                f"kiln compile a.onnx --window monai --ensemble b.onnx --target {target} --precision fp16"
            )
            graph = self.shell(f"{command} --stop-after narrow-storage")
            self.assertRegex(graph, r"f16\[1, 32, 64, 64\]")
            self.assertNotRegex(graph, r"f16\[1, 16, [^6]")  # The slab, whose size is symbolic.
            self.shell(command)
            self.assertLess(error(kiln.load("a.so").run({"ct": volume})["scores"], expected), 1e-2)

    def test_labels_take_the_smallest_type(self):
        volume = noise(1, 2, 9, 5)
        for classes, dtype in ((256, np.uint8), (257, np.uint16)):
            model = network((4, 4), classes=classes)
            labels = kiln.load(kiln.compile(model, "m.so", window="monai", argmax=True)).run({"ct": volume})[
                "scores"
            ]
            self.assertEqual(labels.dtype, dtype)
            np.testing.assert_array_equal(labels, monai_logits([model], (4, 4), volume).argmax(1))

    def test_the_rewrite_can_be_dumped_resumed_and_verified(self):
        onnx.save(network((8, 8)), "net.onnx")
        flags = "--window nnunet --overlap 0.3 --mirror 1"
        self.shell(f"kiln compile net.onnx {flags} --dump-dir dump")
        (dumped,) = Path("dump").glob("*slide-windows.txt")
        self.assertIn("overlay", dumped.read_text())
        self.shell(f"kiln compile {dumped} {flags} -o resumed.so")
        inputs = {"ct": noise(1, 2, 30, 11)}
        np.testing.assert_array_equal(*(kiln.load(m).run(inputs)["scores"] for m in ("net.so", "resumed.so")))
        self.assertIn("ok", self.shell(f"kiln verify net.onnx {flags} --kernels"))

    def test_a_build_knows_the_ensembles_files(self):
        for name in "ab":
            onnx.save(network((4, 4)), f"{name}.onnx")
        command = "kiln compile a.onnx --window monai --ensemble b.onnx"
        self.shell(f"{command} --depfile a.d --manifest a.json")
        self.assertIn("b.onnx", Path("a.d").read_text())
        manifest = json.loads(Path("a.json").read_text())
        self.assertEqual(manifest["ensemble"], [manifest["model"]])
        before = contents()
        self.assert_refused(f"{command} -o b.onnx", "b.onnx")
        self.assertEqual(contents(), before)


class LongRuns(Workbench):
    def test_118_classes_take_a_slab_of_memory_along_any_axis(self):
        onnx.save(network((32, 32, 32), channels=1, classes=118), "net.onnx")
        self.shell("kiln compile net.onnx --window nnunet --overlap 0.25 --argmax")
        for shape in ((448, 96, 96), (96, 96, 448)):
            np.save("ct.npy", noise(1, 1, *shape))
            child = subprocess.Popen(
                ["kiln", "run", "net.so", "--input", "ct=ct.npy"], stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = status
            self.assertEqual(status, 0)
            self.assertLess(usage.ru_maxrss * 1024, 250e6)  # All the logits would be 1,950 MB.

    def test_progress_counts_windows_and_can_stop_them(self):
        model, volume = network((16, 16, 16), channels=1), noise(1, 1, 16, 256, 256)
        for target in ("cpu", "opencl"):
            # 58,081 windows.
            module = kiln.load(kiln.compile(model, "m.so", target=target, window="monai", overlap=0.95))
            fractions = []

            def stop_soon(fraction, fractions=fractions):
                fractions.append(fraction)
                if len(fractions) == 3:
                    raise InterruptedError

            self.assertRaises(InterruptedError, module.run, {"ct": volume}, progress=stop_soon)
            self.assertTrue(0 <= fractions[0] <= fractions[1] < fractions[2] < 0.5, fractions)
            small = volume[..., :16, :17]
            expected = monai_logits([model], (16, 16, 16), small, overlap=0.9)
            self.assertLess(error(module.run({"ct": small})["scores"], expected), 1e-5)

    def test_a_terminal_gets_a_bar(self):
        kiln.compile(network((32, 32, 32), channels=1), "m.so", window="monai", overlap=0.99, argmax=True)
        np.save("ct.npy", noise(1, 1, 160, 160, 160))  # Two million windows.
        reader, terminal = pty.openpty()
        command = ["kiln", "run", "m.so", "--input", "ct=ct.npy"]
        with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as child:
            os.close(terminal)
            shown = b""
            try:
                while b"%" not in shown:
                    shown += os.read(reader, 100)
            finally:
                child.terminate()
                os.close(reader)
        self.assertRegex(shown.decode(), r"s: \[[# ]{40}\] \d+%")


class Refusals(Workbench):
    def test_each_flag_and_model_that_cannot_work_is_named(self):
        onnx.save(network((8, 8)), "net.onnx")
        models = {
            "wider": network((8, 16)),
            "classes": network((8, 8), classes=1),
            "pairs": network((8, 8), batch=2),
            "free": network(("h", "w")),
            "pooled": parse("(float[1, 2, 8, 8] x) => (float[1, 128] y) { y = Flatten(x) }"),
            "mask": parse("(float[1, 2, 8, 8] x) => (bool[1, 2, 8, 8] y) { y = IsNaN(x) }"),
        }
        for name, model in models.items():
            onnx.save(model, f"{name}.onnx")
        for words, cause in [
            ("net.onnx --overlap 1", "--overlap 1 is impossible"),
            ("net.onnx --overlap -0.1", "--overlap -0.1 is impossible"),
            ("net.onnx --overlap nan", "--overlap nan is impossible"),
            ("net.onnx --mirror 2", "spatial axes are 0 to 1"),
            ("net.onnx --mirror 1,1", "axis 1 twice"),
            ("net.onnx --ensemble wider.onnx", "--ensemble wider.onnx: it maps f32[1, 2, 8, 16] to"),
            ("net.onnx --ensemble classes.onnx", "to f32[1, 1, 8, 8], but the first model maps"),
            ("net.onnx --ensemble missing.onnx", "missing.onnx"),
            ("classes.onnx --argmax", "two classes or more"),
            ("net.onnx --target cortex-m7", "firmware needs fixed shapes; leave it out"),
            ("pairs.onnx", "a batch of 1"),
            ("free.onnx", "--input-shape ct=1x"),
            ("pooled.onnx", "the window's spatial axes"),
            ("mask.onnx", "floating-point scores"),
            ("net.onnx --padding reflect --padding-value 1", "only to --padding constant"),
            ("model.onnx", "two or three spatial axes"),
        ]:
            with self.subTest(words):
                self.assert_refused(f"kiln compile --window nnunet {words}", cause)
        self.assertIn("--argmax requires --window", self.shell("kiln compile net.onnx --argmax", status=2))

    def test_a_volume_of_the_wrong_form_is_named(self):
        module = kiln.load(kiln.compile(network((4, 4, 4)), "m.so", window="nnunet"))
        for shape, cause in [
            ((2, 9, 9, 9), "5 axes and not 4"),
            ((1, 3, 9, 9, 9), r"\[batch, 2, depth, height, width\] where axis 1 is 2"),
            ((1, 2, 0, 9, 9), "depth is from 1"),
        ]:
            self.assertRaisesRegex(kiln.InputError, cause, module.run, {"ct": noise(*shape)})
