"""Runs clang-tidy on the given C++ and CUDA sources, and on the headers that they include.

CUDA sources are read as the emulator compiles them, with flags from CMake's compilation database.
"""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/tidy"
sys.path.insert(0, str(ROOT))

import setup  # noqa: E402


def preprocessor_flags(command: str) -> Iterator[str]:
    """The rest of a command is for GCC and its sanitizers, and clang may not know it."""
    words = iter(shlex.split(command))
    for word in words:
        if word in ("-isystem", "-include"):
            yield from (word, next(words))
        elif word.startswith(("-I", "-D", "-U")):
            yield word


def cmake_flags() -> dict[Path, list[str]]:
    """By folder, so that a source is read once however many targets compile it, or if none do."""
    configure = ["cmake", "-S", str(ROOT), "-B", str(BUILD), "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).parent: entry["command"] for entry in reversed(entries)}
    return {folder: list(preprocessor_flags(command)) for folder, command in commands.items()}


def system_includes() -> list[str]:
    """Python's and torch's headers for the binding; CuTe's and CUDA's for an emulator test."""
    folders = [sysconfig.get_path("include"), *setup.cpp_extension.include_paths()]
    folders.append(f"{sysconfig.get_path('purelib')}/cutlass_library/source/include")
    if isinstance(toolkit := setup.find_toolkit(), setup.Toolkit):
        folders += [f"{toolkit.home}/include", f"{toolkit.home}/include/cccl"]
    return [f"-isystem{folder}" for folder in folders]


def main(paths: list[str]) -> bool:
    by_folder, system = cmake_flags(), system_includes()
    as_setup_does = [f"-I{ROOT / 'csrc'}", "-DUSE_CUDA", *setup.COMMON_FLAGS]

    system.append("-D__CUDA_ARCH_LIST__=900")  # nvcc would define it

    def is_clean(source: Path) -> bool:
        flags = ["-x", "c++", "-std=c++20", *by_folder.get(source.parent, as_setup_does), *system]
        if source.parent.name in ("eager", "examples"):  # not held to the stable ABI
            flags += ["-UTORCH_TARGET_VERSION", "-DTORCH_EXTENSION_NAME=_eager"]
        result = subprocess.run(
            ["clang-tidy", "--quiet", str(source), "--", *flags], capture_output=True, text=True
        )
        if result.returncode:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    sources = [Path(path).resolve() for path in paths if path.endswith((".cpp", ".cu"))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(is_clean, sources))
    print(f"clang-tidy: {clean} of {len(sources)} sources are clean")
    return clean == len(sources)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
