#!/usr/bin/env python3
"""Checks the tracked files with clang-format, clang-tidy, ruff and mypy.

`tools/bootstrap lint` installs those tools and runs this. Sources that pass clang-tidy are remembered by
content in ~/.cache/kiln/tidy, which every checkout shares.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
TIDY_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln" / "tidy"
C_FAMILY_SUFFIXES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
INCLUDE_DIRECTIVE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
INCLUDE_FLAG = re.compile(r"(?:-I|-isystem|-iquote)(.*)")


@dataclass(frozen=True)
class CompileCommand:
    directory: Path
    arguments: tuple[str, ...]

    def search_path(self) -> list[Path]:
        matches = ((INCLUDE_FLAG.fullmatch(flag), following) for flag, following in pairwise(self.arguments))
        return [self.directory / (match[1] or following) for match, following in matches if match]


@cache
def find_tool(name: str) -> str:
    tool = shutil.which(name, path=BUILD / "tools-venv" / "bin") or shutil.which(name)
    if tool is None:
        sys.exit(f"error: {name} is not installed; run tools/bootstrap lint")
    return tool


def run_tool(name: str, *arguments: str | Path) -> bool:
    """Returns whether the tool passed, and shows its output only if it did not."""
    result = subprocess.run([find_tool(name), *arguments], cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(f"{name} failed:\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode == 0


def tracked_files() -> list[Path]:
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def load_compile_commands() -> dict[Path, list[CompileCommand]]:
    database = BUILD / "compile_commands.json"
    if not database.exists():
        sys.exit(f"error: {database} is missing; run tools/bootstrap build")
    commands: dict[Path, list[CompileCommand]] = {}
    for entry in json.loads(database.read_text()):
        directory = Path(entry["directory"])
        command = CompileCommand(directory, tuple(shlex.split(entry["command"])))
        commands.setdefault((directory / entry["file"]).resolve(), []).append(command)
    return commands


@cache
def included_names(file: Path) -> list[str]:
    return [name.decode() for name in INCLUDE_DIRECTIVE.findall(file.read_bytes())]


def project_files_read(source: Path, command: CompileCommand) -> set[Path]:
    """The source and every project header it may include.

    Scanning the text ignores #if, so it errs toward too many; unlike the build's records it is never stale.
    """
    search_path = command.search_path()
    found = {source}
    pending = [source]
    while pending:
        file = pending.pop()
        for name in included_names(file):
            candidates = (directory / name for directory in (file.parent, *search_path))
            for header in (candidate.resolve() for candidate in candidates if candidate.is_file()):
                if header.is_relative_to(ROOT) and header not in found:
                    found.add(header)
                    pending.append(header)
    return found


def cache_entry(source: Path, commands: Sequence[CompileCommand], tool_version: str) -> Path:
    """The file whose existence records that this exact input passed clang-tidy."""
    files = {folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)}
    parts = [tool_version]
    for command in commands:
        files |= project_files_read(source, command)
        parts += command.arguments
    parts += [
        f"{file} {hashlib.sha256(file.read_bytes()).hexdigest()}" for file in sorted(files) if file.exists()
    ]
    return TIDY_CACHE / hashlib.sha256("\0".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def check_tidy(files: Sequence[Path]) -> bool:
    commands = load_compile_commands()
    # The later lines name the host's CPU, which has no bearing on the result.
    version = subprocess.check_output([find_tool("clang-tidy-19"), "--version"], text=True).splitlines()[0]
    entries = {file: cache_entry(file, commands[file], version) for file in files if file in commands}
    stale = [source for source, entry in entries.items() if not entry.exists()]
    print(f"clang-tidy: {len(stale)} to check, {len(entries) - len(stale)} cached", file=sys.stderr)
    TIDY_CACHE.mkdir(parents=True, exist_ok=True)

    def check(source: Path) -> bool:
        passed = run_tool("clang-tidy-19", "--quiet", "-p", BUILD, source)
        # A file edited meanwhile leaves it unknown which version passed.
        if passed and cache_entry(source, commands[source], version) == entries[source]:
            entries[source].touch()
        return passed

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, stale))
    return all(results)


def check_c_family(files: Sequence[Path], fix: bool) -> bool:
    mode = ["-i"] if fix else ["--dry-run", "--Werror"]
    return all([run_tool("clang-format-19", *mode, *files), check_tidy(files)])


def is_test(file: Path) -> bool:
    return file.is_relative_to(ROOT / "test") or file.name.startswith("test_")


def check_python(files: Sequence[Path], fix: bool) -> bool:
    if fix:
        subprocess.run([find_tool("ruff"), "check", "--silent", "--fix-only", *files], cwd=ROOT)
    results = [
        run_tool("ruff", "format", *([] if fix else ["--check"]), *files),
        run_tool("ruff", "check", *files),
    ]
    if typed := [file for file in files if not is_test(file)]:
        # Ignoring installed packages gives the same verdict on every machine.
        results.append(run_tool("mypy", "--no-site-packages", *typed))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="check only these")
    parser.add_argument("--fix", action="store_true", help="format the files first")
    options = parser.parse_args()
    for file in options.files:
        if not file.is_file():
            parser.error(f"{file} is not a file")

    files = [file.resolve() for file in options.files] or tracked_files()
    results = []
    if python_files := [file for file in files if file.suffix == ".py"]:
        results.append(check_python(python_files, options.fix))
    if c_family_files := [file for file in files if file.suffix in C_FAMILY_SUFFIXES]:
        results.append(check_c_family(c_family_files, options.fix))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
