"""Windows programs that link modules."""

import shutil
from pathlib import Path

from wine_bench import MINGW, WINE, WineBench
from workbench import BUILD, SOURCE, Layer, check_sums

SUMS = f"-I. '{SOURCE}/test/harness/print_sums.c' -o sums.exe"

# There is no Microsoft SDK here, so these stand for the little of it that print_sums.c uses.
STAND_INS = {
    "stdio.h": "int printf(const char*, ...), puts(const char*);",
    "start.c": "int _fltused, main(int, char**); void exit(int);"
    "void mainCRTStartup(void) { exit(main(1, 0)); }",
    "msvcrt.def": "LIBRARY msvcrt.dll\nEXPORTS\nprintf\nputs\nexit\nmemset",
}


class Linking(WineBench):
    def setUp(self) -> None:
        super().setUp()
        self.layers = self.layer, Layer(seed=2, columns=20)
        self.layers[1].save("other.onnx")

    def compile_both(self, extension: str) -> None:
        self.shell(f"kiln compile model.onnx -o first.{extension} --name first")
        self.shell(f"kiln compile other.onnx -o second.{extension} --name second --arch x86-64")

    def test_gcc_and_clang_link_two_dlls_or_two_static_libraries(self) -> None:
        for name, text in STAND_INS.items():
            Path("sdk").mkdir(exist_ok=True)
            Path("sdk", name).write_text(text)
        self.shell("llvm-dlltool-19 -m i386:x86-64 -d sdk/msvcrt.def -l sdk/msvcrt.lib")
        clang = (
            "clang-19 --target=x86_64-pc-windows-msvc -ffreestanding -nostdlib -fuse-ld=lld -Isdk "
            "sdk/start.c sdk/msvcrt.lib /usr/x86_64-w64-mingw32/lib/libkernel32.a -Wl,-opt:ref,-opt:icf"
        )
        for extension in ("dll", "lib"):
            self.compile_both(extension)
            for compiler in (MINGW, clang):
                self.shell(f"{compiler} {SUMS} first.lib second.lib")
                check_sums(self.shell(f"{WINE} sums.exe"), *self.layers)
            if extension == "dll":
                check_sums(
                    self.shell(f"{MINGW} {SUMS} first.dll second.dll && {WINE} sums.exe"), *self.layers
                )
                self.shell("rm first.dll second.dll")

    def test_cmake_makes_them_for_a_windows_project(self) -> None:
        self.shell(f"cmake --install '{BUILD}' --prefix kiln")
        shutil.copytree(SOURCE / "test/install/project", "app")
        shutil.copy(SOURCE / "test/harness/print_sums.c", "app")
        self.shell("cp model.onnx app/first.onnx && cp other.onnx app/second.onnx")
        settings = f"-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_C_COMPILER={MINGW} '-DKiln_ROOT={Path.cwd()}/kiln'"
        self.shell(f"cmake -S app -B build -G Ninja {settings} && ninja -C build")
        self.shell("cp build/sums.exe build/kiln/second/second.dll build/kiln/second/second.weights .")
        check_sums(self.shell(f"{WINE} sums.exe"), *self.layers)
        self.assertIn("no work to do", self.shell("ninja -C build"))
