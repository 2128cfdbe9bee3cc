"""`cmake --install`, moved elsewhere, as CMake and Python find it."""

import os
import shutil
import sys
from pathlib import Path

from workbench import BUILD, SOURCE, Layer, Workbench, check_sums


class Installed(Workbench):
    def setUp(self) -> None:
        super().setUp()
        self.shell(f"cmake --install '{BUILD}' --prefix installed && mv installed 'the prefix'")
        self.prefix = Path("the prefix").resolve()

    def test_a_project_builds_its_models_and_follows_their_weights(self) -> None:
        shutil.copytree(SOURCE / "test/install/project", "my app")
        shutil.copy(SOURCE / "test/harness/print_sums.c", "my app")
        second = Layer(seed=2, columns=20)
        self.layer.save("my app/first.onnx", external="first.bin")
        second.save("my app/second.onnx")
        self.shell(
            f"cmake -S 'my app' -B build -G Ninja -DCMAKE_C_COMPILER=clang-19 '-DKiln_ROOT={self.prefix}'"
        )
        self.shell("ninja -C build")
        check_sums(self.shell("build/sums"), self.layer, second)
        self.assertIn("no work to do", self.shell("ninja -C build"))

        retrained = Layer(seed=3)
        Path("my app/first.bin").write_bytes(retrained.w.tobytes())
        log = self.shell("ninja -C build")
        self.assertTrue("model first" in log and "model second" not in log, log)
        check_sums(self.shell("build/sums"), retrained, second)

    def test_the_python_package_finds_its_own_program(self) -> None:
        script = "import kiln; print(kiln.load(kiln.compile('model.onnx')).inputs[0].name, kiln.__file__)"
        environment = {**os.environ, "PATH": "", "PYTHONPATH": f"{self.prefix}/lib/python3/dist-packages"}
        printed = self.shell(f"'{sys.executable}' -c \"{script}\"", env=environment)
        self.assertTrue(printed.startswith(f"x {self.prefix}"), printed)

    def test_it_carries_the_notices_of_what_it_links_in_and_bundles(self) -> None:
        notices = self.prefix / "share/doc/kiln/notices"
        self.assertIn("Apache", (notices / "liblld-19-dev").read_text())
        self.assertIn("Version 2.0", (notices / "common-licenses/Apache-2.0").read_text())
        # What a portable build adds, on a program that loads libzip.
        scripts = "".join(
            f'include("{SOURCE}/cmake/{name}.cmake")\n' for name in ("Notices", "BundleLibraries")
        )
        Path("bundle.cmake").write_text(scripts)
        settings = f"-Dprogram='{BUILD}/bin/kiln-measure' '-DCMAKE_INSTALL_PREFIX={self.prefix}'"
        self.shell(f"cmake {settings} -P bundle.cmake")
        for library in ("libzip", "libbz2"):
            self.assertTrue(
                list(self.prefix.glob(f"lib/kiln/{library}*")) and list(notices.glob(f"{library}*")), library
            )
