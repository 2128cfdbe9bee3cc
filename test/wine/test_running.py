"""DLLs that a Windows program loads by their path."""

import os
import shutil
import unittest
from pathlib import Path

import numpy as np
import onnx
from wine_bench import MINGW, PROGRAMS, WineBench
from workbench import DEMO, SOURCE, noise, parse, save_large_model

import kiln

COMPILE = "kiln compile model.onnx --arch x86-64 -o model.dll"


class Answers(WineBench):
    def test_the_best_code_for_this_cpu_gives_the_bits_that_it_does_on_linux(self) -> None:
        self.shell(f"kiln compile '{DEMO}/model.onnx' -o demo.dll")
        x = onnx.numpy_helper.to_array(onnx.load_tensor(DEMO / "test_data_set_0/input_0.pb"))
        y = self.run_dll("demo.dll", x)
        flags = Path("/proc/cpuinfo").read_text().split()
        best = "x86-64-v4" if "avx512bw" in flags else "x86-64-v3" if "avx2" in flags else "x86-64"
        self.assertEqual(self.metadata["target"], f"cpu:{best}")
        [expected] = kiln.load(kiln.compile(DEMO / "model.onnx", arch=best)).run({"input": x}).values()
        self.assertEqual(y.tobytes(), expected.tobytes())

    def test_random_ops_draw_afresh(self) -> None:
        model = parse("(float[3, 64] x) => (float[3, 64] y) { y = RandomUniformLike(x) }")
        kiln.compile(model, "random.dll", arch="x86-64")
        first, second = (self.run_dll("random.dll", self.layer.x) for _ in range(2))
        self.assertLess(np.mean(first == second), 0.1)


class Weights(WineBench):
    def test_separate_ones_are_found_in_any_script_and_on_a_long_path(self) -> None:
        folder = Path("Données du 患者 v1.0")
        folder.mkdir()
        self.shell(f"kiln compile model.onnx --arch x86-64 --separate-weights -o '{folder}/réseau.dll'")
        dll = f"{folder}\\réseau.dll"
        self.layer.check(self.run_dll(dll, self.layer.x))
        self.assertTrue(self.play("check-again", dll)[0].endswith(f"{folder}\\réseau.weights"))

        far = Path("ж" * 100, "b" * 100, "c" * 100, "вес")
        far.parent.mkdir(parents=True)
        shutil.move(folder / "réseau.weights", far)
        self.assert_refused(
            self.command_to_run(dll, self.layer.x), f"{folder}\\réseau.weights'; put the file"
        )
        self.layer.check(self.run_dll(dll, self.layer.x, str(far)))
        far.write_bytes(far.read_bytes()[1:])
        self.assert_refused(self.command_to_run(dll, self.layer.x, str(far)), "cut short")

    def test_a_damaged_module_refuses_to_run(self) -> None:
        self.shell(COMPILE)
        whole = Path("model.dll").read_bytes()
        # The message is among the constants, which the checksum of the code covers.
        for part in (self.layer.w[5, 5].tobytes(), b"there is no output"):
            Path("bad.dll").write_bytes(whole.replace(part, bytes(len(part))))
            self.assert_refused(
                self.command_to_run("bad.dll", self.layer.x), "status 7: the module does not match"
            )

    @unittest.skipUnless(
        os.environ.get("KILN_LARGE_TESTS"), "needs KILN_LARGE_TESTS=1, and 10 GB of disk and of memory"
    )
    def test_weights_may_pass_four_gigabytes(self) -> None:
        for rows, flags in ((9_000_000, []), (17_000_000, ["--separate-weights"])):
            last = noise(1, 64)
            save_large_model("large.onnx", rows, last, self.layer)
            kiln.compile("large.onnx", "large.dll", arch="x86-64", flags=flags)
            self.shell("kiln verify large.dll")
            with open("large.dll", "ab") as file:
                file.write(b"where a signature goes")
            self.layer.check(np.maximum(self.run_dll("large.dll", np.int64([rows - 1])), 0), last)
            self.assert_refused("kiln compile large.onnx --arch x86-64 -o s.lib", "add --separate-weights")
        self.assert_refused("kiln compile large.onnx --arch x86-64 -o large.dll", "more than 4 GB")


class Threads(WineBench):
    def test_a_team_follows_the_cores_and_the_affinity(self) -> None:
        self.shell(COMPILE)
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = {Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)}
        self.assertEqual(self.play("teams"), [str(len(cores)), "5", "1"])

    def test_a_thousand_loads_leak_nothing(self) -> None:
        self.shell(f"{COMPILE} --separate-weights")
        _, before, after = self.play("cycle")
        self.assertEqual(after, before)

    def test_a_run_reports_its_progress_and_stops(self) -> None:
        products = "".join(f"p{i + 1} = MatMul(p{i}, square) " for i in range(200))
        model = parse(
            f"(float[rows, 64] x) => (float[rows, 1024] p200) {{ p0 = MatMul(x, wide) {products} }}",
            wide=noise(64, 1024),
            square=noise(1024, 1024),
        )
        kiln.compile(model, "slow.dll", arch="x86-64")
        first, second, third = map(float, self.play("stop", "slow.dll"))
        self.assertTrue(0 <= first <= second <= third < 1 and third > 0, (first, second, third))


class Conventions(WineBench):
    def test_kernels_keep_registers_and_can_be_unwound(self) -> None:
        self.shell("kiln compile model.onnx -o model.dll")
        self.assertEqual(self.play("keep-registers"), [str(number) for number in range(6, 16)])
        [depth] = self.play("unwind")
        self.assertGreater(int(depth), 3)

    def test_the_runtime_declares_kernel32_as_its_headers_do(self) -> None:
        self.shell(f"{MINGW} -std=c++20 -fsyntax-only -I'{SOURCE}' '{SOURCE}/test/wine/kernel32_check.cpp'")


class Drivers(WineBench):
    def test_opencl_runs_through_the_systems_library(self) -> None:
        self.shell("kiln compile model.onnx --target opencl -o model.dll")
        self.layer.check(self.run_dll("model.dll", self.layer.x))
        self.assert_refused(
            self.command_to_run("model.dll", self.layer.x),
            "status 4: cannot load OpenCL.dll",
            env={**os.environ, "WINEDLLOVERRIDES": "opencl="},
        )

    @unittest.skipUnless((PROGRAMS / "../../cuda-sim").exists(), "needs NVRTC")
    def test_cuda_takes_its_driver_only_from_the_system_folder(self) -> None:
        self.shell("kiln compile model.onnx --target cuda --arch sm_80 -O1 -o model.dll")
        Path("old.c").write_text("int cuDriverGetVersion(int* version) { *version = 10020; return 0; }")
        self.shell(f"{MINGW} -shared old.c -o nvcuda.dll && cp '{PROGRAMS}/run_tensors.exe' .")
        beside_the_program = self.command_to_run("model.dll", self.layer.x).replace(
            f"{PROGRAMS}/run_t", "run_t"
        )
        self.assert_refused(beside_the_program, "status 4: cannot load nvcuda.dll")
        installed = Path(shutil.move("nvcuda.dll", PROGRAMS / "prefix/drive_c/windows/system32"))
        self.addCleanup(installed.unlink)
        self.assert_refused(beside_the_program, "the NVIDIA driver serves CUDA 10.2")
