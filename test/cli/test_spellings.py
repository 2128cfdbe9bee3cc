"""The command line as people meet it: TVM's spellings, help, suggestions and progress."""

import json
import os
import pty
import subprocess
from pathlib import Path
from typing import Any

import onnx
from workbench import Workbench, parse


class TvmSpellings(Workbench):
    def describe(self, flags: str) -> Any:
        self.shell(f"kiln compile model.onnx -O0 {flags}")
        return json.loads(self.shell("kiln inspect model.so --json"))

    def test_targets(self) -> None:
        for spelling, target in {
            "llvm -mcpu=skylake-avx512": "cpu:skylake-avx512",
            "llvm  -keys=cpu -mcpu=core-avx2 -num-cores=4": "cpu:core-avx2",
            "llvm -device=arm_cpu -mtriple=aarch64-linux-gnu -mattr=+neon": "cpu:generic",
            "llvm": self.describe("")["target"],
            "opencl -device=adreno": "adreno",
        }.items():
            self.assertEqual(self.describe(f"--target '{spelling}'")["target"], target)
        android = self.describe("--target 'llvm -mtriple=arm64-linux-android -mcpu=cortex-a76'")
        self.assertEqual(android["requirements"]["triple"], "aarch64-unknown-linux-android")
        # No NVRTC is needed to be refused.
        self.assert_refused("kiln compile model.onnx --target 'cuda -arch=sm_8'", "CUDA architecture 'sm_8'")

    def test_shapes_give_the_same_module_as_kilns_own(self) -> None:
        model = parse("(float[a, b] x, float[c] y, float z) => (float[a, b] out) { out = Sum(x, y, z) }")
        model.graph.input[0].name = model.graph.node[0].input[0] = "input:0"
        onnx.save(model, "model.onnx")
        self.assertEqual(
            self.describe("--input-shapes 'input:0:[2, 3] y: [3] z:[]'")["outputs"][0]["shape"], [2, 3]
        )
        first = Path("model.so").read_bytes()
        self.describe("--input-shape input:0=2x3 --input-shape y=3 --input-shape z=")
        self.assertTrue(Path("model.so").read_bytes() == first)

    def test_what_has_no_meaning_here_is_refused(self) -> None:
        for flags, words in {
            "--target 'llvm -libs=mkl'": "nothing like -libs",
            "--target 'llvm skylake'": "like -mcpu=",
            "--target 'llvm -mcpu=x86-64 -mattr=+avx2'": "drop +avx2",
            "--target 'llvm -mtriple=armv7l-linux-gnueabihf'": "x86_64 or aarch64",
            "--target 'llvm -mtriple=aarch64-linux-gnu -mcpu=haswell'": "not a CPU for",
            "--target 'llvm -mcpu=haswell' --arch znver3": "drop --arch",
            "--input-shapes 'x=[1,64]'": "write it like",
            "--input-shapes 'x:[1,64'": "write it like",
            "--input-shapes 'x:[-1,64]'": "write it like",
        }.items():
            self.assert_refused(f"kiln compile model.onnx {flags}", words)


class Guidance(Workbench):
    def test_a_mistyped_name_gets_a_suggestion(self) -> None:
        for flags, meant in {
            "--target opnecl": "opencl",
            "--target 'lvm -mcpu=haswell'": "llvm",
            "--target 'llvm -mcpu=hasswell'": "haswell",
            "--disable-pass simplfy": "simplify",
            "--print-after fsue": "fuse",
            "--input-shapes 'xx:[1,64]'": "x",
        }.items():
            self.assert_refused(f"kiln compile model.onnx {flags}", f"did you mean '{meant}'?")

    def test_every_help_has_an_example(self) -> None:
        for command in ("", "compile", "verify", "tune", "run", "bench", "inspect"):
            self.assertRegex(self.shell(f"kiln {command} --help"), rf"Examples?:\s+kiln {command}")

    def test_verify_follows_tuning_records(self) -> None:
        Path("empty.jsonl").touch()
        self.shell("kiln verify model.onnx --tuning-records empty.jsonl")
        self.assert_refused(
            "kiln verify model.onnx --tuning-records empty.jsonl --require-records", "no usable record"
        )

    def test_a_long_compile_shows_progress_on_a_terminal(self) -> None:
        os.mkfifo("slow.onnx")
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        shown = b""
        with subprocess.Popen(
            ["kiln", "compile", "slow.onnx"], stderr=terminal, env={**os.environ, "TERM": "xterm"}
        ):
            os.close(terminal)
            while b" s: import" not in shown:
                shown += os.read(screen, 100)
            Path("slow.onnx").write_bytes(Path("model.onnx").read_bytes())
            while b"kernels)" not in shown:
                shown += os.read(screen, 100)
        self.assertIn(b"\r\x1b[Kwrote slow.so", shown)
