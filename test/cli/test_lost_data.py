"""No command writes over what it reads, nor over a file of a derived name that Kiln did not write."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
from workbench import SOURCE, Layer, Workbench, contents

import kiln

READS, FOREIGN = "this command reads it", "Kiln did not write"


class LostData(Workbench):
    def assert_keeps(self, command: str, words: str, folder: str = ".") -> None:
        before = contents(folder)
        self.assert_refused(command, words)
        after = contents(folder)
        self.assertTrue(after == before if folder == "." else before.items() <= after.items(), command)

    def test_compile_keeps_its_sources(self) -> None:
        np.save("x.npy", self.layer.x)
        shutil.copy(SOURCE / "test/tune/records_v1.jsonl", "records")
        os.link("model.onnx", "hard")
        os.symlink(".", "here")
        for external, flags in (
            ("m.weights", "--separate-weights"),
            ("m.h", ""),
            ("m.so", ""),
            ("data", "-o data"),
        ):
            self.layer.save("m.onnx", external)
            self.assert_keeps(f"kiln compile m.onnx {flags}", "cannot write")
            os.remove(external)
        for flags in (
            "-o hard",
            "--depfile here/model.onnx",
            "--const x=x.npy --manifest x.npy",
            "--tuning-records records -o records",
        ):
            self.assert_keeps(f"kiln compile model.onnx {flags}", READS)

    def test_compile_keeps_a_users_files_of_the_names_that_it_derives(self) -> None:
        for name, flags in (
            ("mine.h", "-o mine.so"),
            ("mine.h", "-o mine.a --target cortex-m7 --dim rows=1"),
            ("model.weights", "--separate-weights"),
            ("model.so", ""),
            ("model.a", "--target cortex-m7 --dim rows=1"),
        ):
            Path(name).write_text("int mine(void);" + " " * 305)
            self.assert_keeps(f"kiln compile model.onnx {flags}", FOREIGN)
            os.remove(name)
        self.shell("echo 'int f;' | clang-19 -shared -xc - -o model.so")
        self.assert_keeps("kiln compile model.onnx", FOREIGN)

    def test_compile_replaces_its_own_files_and_one_that_is_named(self) -> None:
        shutil.copy(SOURCE / "test/formats/format1.module", "model.so")
        Path("named.so").write_text("anything")
        for flags in ("--separate-weights --dump-dir dump", "--target cortex-m7 --dim rows=1", "-o named.so"):
            for seed in (2, 3):
                Layer(seed).save("model.onnx")
                self.shell(f"kiln compile model.onnx {flags}")
        Layer(3).check(kiln.load("model.so").run({"x": self.layer.x})["y"])

    def test_a_folder_of_outputs_keeps_a_users_files(self) -> None:
        for command, name in (
            ("compile model.onnx --dump-dir", "report.html"),
            ("verify model.onnx --dump-dir", "00-import.txt"),
            ("tune model.onnx -o r.jsonl --trials 1 --export", "start.so"),
            ("tune model.onnx -o r.jsonl --trials 1 --export", "trials.json"),
        ):
            Path("folder").mkdir()
            Path("folder", name).write_text("mine")
            self.assert_keeps(f"kiln {command} folder", FOREIGN, "folder")
            shutil.rmtree("folder")

    def test_an_edited_dump_is_not_dumped_over(self) -> None:
        self.shell("kiln compile model.onnx --dump-dir dump")
        self.assert_keeps("kiln compile dump/00-import.txt -o other.so --dump-dir dump", READS, "dump")

    def test_run_and_bench_keep_the_module_and_the_inputs(self) -> None:
        self.shell("kiln compile model.onnx --separate-weights")
        np.savez("x.npz", x=self.layer.x)
        for name in ("model.so", "./x.npz", "model.weights"):
            self.assert_keeps(f"kiln run model.so --input x.npz -o {name}", READS)
            self.assert_keeps(f"kiln bench model.so --input x.npz --trace {name}", READS)

    def test_tune_adds_only_to_records(self) -> None:
        self.shell("kiln compile model.onnx --manifest m.json")
        for name in ("model.onnx", "model.so", "model.h", "m.json"):
            self.assert_keeps(f"kiln tune model.onnx -o {name}", "other than tuning records")
        shutil.copy(SOURCE / "test/tune/records_v1.jsonl", "old.jsonl")
        self.shell("kiln tune model.onnx -o old.jsonl --time 0")
        self.assertTrue(
            Path("old.jsonl").read_text().startswith((SOURCE / "test/tune/records_v1.jsonl").read_text())
        )

    def test_a_signal_leaves_no_temporary_files(self) -> None:
        Path("tmp").mkdir()
        Layer(columns=4000).save("large.onnx")
        for command, request in (
            ("tune large.onnx -o r.jsonl", signal.SIGTERM),
            ("tune large.onnx -o r.jsonl", signal.SIGHUP),
            ("verify large.onnx --dim rows=20000", signal.SIGTERM),
        ):
            environment = {**os.environ, "TMPDIR": os.path.abspath("tmp")}
            with subprocess.Popen(
                ["kiln", *command.split()], env=environment, stderr=subprocess.DEVNULL
            ) as process:
                while process.poll() is None and not list(Path("tmp").glob("*/*.so")):
                    time.sleep(0.005)
                process.send_signal(request)
            self.assertEqual((process.returncode, os.listdir("tmp")), (-request, []), command)
