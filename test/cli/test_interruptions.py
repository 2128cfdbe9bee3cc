"""Compiles that do not finish, and modules that are not whole."""

import contextlib
import os
import resource
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

from workbench import Layer, Workbench, contents


def open_files(process: int, folder: Path) -> list[int]:
    """The sizes of the files that a process has open in a folder."""
    with contextlib.suppress(FileNotFoundError):
        links = Path(f"/proc/{process}/fd").iterdir()
        return [link.stat().st_size for link in links if link.readlink().parent == folder]
    return []


class UnfinishedCompiles(Workbench):
    def setUp(self) -> None:
        super().setUp()
        Path("out").mkdir()
        Path("tmp").mkdir()
        self.environment = {**os.environ, "TMPDIR": os.path.abspath("tmp")}
        Layer(seed=2, columns=2000).save("large.onnx")

    def test_no_room_leaves_the_earlier_files(self) -> None:
        for flags in ("-o out/m.so", "-o out/m.a", "-o out/m.so --separate-weights"):
            self.shell(f"kiln compile model.onnx {flags} --manifest out/m.json")
            earlier = contents("out")
            command = f"kiln compile large.onnx {flags} --manifest out/m.json --name other"
            for room in (0, 30_000, 60_000, 300_000):  # From the linker's inputs to the weights.
                limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
                self.assert_refused(command, "File too large", preexec_fn=limit, env=self.environment)
            self.assert_refused(f"{command} --depfile /dev/full", "No space left", env=self.environment)
            self.assertTrue(contents("out") == earlier, flags)
            self.assertEqual(os.listdir("tmp"), [])

    def test_no_room_for_the_linked_code_is_an_ordinary_error(self) -> None:
        # With the code of many CPUs, what the linker writes is larger than anything that it reads.
        cpus = "x86-64,core2,penryn,nehalem,sandybridge,ivybridge,haswell,skx,cascadelake"
        command = f"kiln compile model.onnx --separate-weights --arch {cpus}"
        self.shell(command)
        section_table = int.from_bytes(
            Path("model.so").read_bytes()[40:48], "little"
        )  # Ends the linked part.
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (section_table, section_table))
        self.assert_refused(command, "error: cannot write 'model.so'", preexec_fn=limit, env=self.environment)
        self.assertEqual(os.listdir("tmp"), [])

    def test_a_kill_leaves_the_earlier_files(self) -> None:
        flags = ["-o", "out/m.so", "--separate-weights"]
        self.shell(f"kiln compile model.onnx {' '.join(flags)}")
        earlier = contents("out")
        os.mkfifo("unread")  # The compile waits there, with its module, weights and header written.
        for kill in (signal.SIGKILL, signal.SIGTERM):
            command = ["kiln", "compile", "large.onnx", *flags, "--name", "other", "--depfile", "unread"]
            with subprocess.Popen(command, env=self.environment) as process:
                while process.poll() is None:
                    if sum(size > 0 for size in open_files(process.pid, Path("out").resolve())) == 3:
                        process.send_signal(kill)
                    time.sleep(0.01)
            self.assertEqual(process.returncode, -kill)
            self.assertTrue(contents("out") == earlier)
            self.assertEqual(os.listdir("tmp"), [])


class BrokenModules(Workbench):
    def test_a_cut_module_is_an_error(self) -> None:
        for name in ("model.so", "model.a"):
            self.shell(f"kiln compile model.onnx -o {name}")
            whole = Path(name).read_bytes()
            for size in (9, 70, 900, len(whole) // 2, len(whole) - 1):
                Path("cut").write_bytes(whole[:size])
                for command in ("inspect", "run"):
                    self.assert_refused(f"kiln {command} cut", "cut short")

    def test_inspect_loads_no_code(self) -> None:
        self.shell("kiln compile model.onnx")
        self.assertIn("model.so", self.shell("LD_DEBUG=files kiln bench model.so --seconds 0"))
        self.assertNotIn("model.so", self.shell("LD_DEBUG=files kiln inspect model.so"))
