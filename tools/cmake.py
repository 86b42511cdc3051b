"""Builds CMake targets on first use."""

import fcntl
import functools
import os
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command: str | Path) -> str:
    """Its output. The environment's own cmake and ninja come first."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@functools.cache
def built(target: str, *options: str, source: Path = ROOT, folder: str = "cmake") -> Path:
    """The path of an up-to-date program or library. Processes that share a folder take turns."""
    build = ROOT / "build" / folder
    build.mkdir(parents=True, exist_ok=True)
    with open(build / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (build / "build.ninja").exists():
            run("cmake", "-S", source, "-B", build, "-G", "Ninja", *options)
        run("ninja", "-C", build, f"-j{os.cpu_count()}", target)
    return build / target
