"""Builds the sdist and manylinux wheels, which need no compiler or toolkit, into dist/.

The libraries are compiled once. Each Python then adds its thin modules, and a shortcut for each
release of torch.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
PARTS = ROOT / "build/wheel"
# 8.6's code serves 8.9. The PTX is for GPUs above 10.0 that have no code here.
ARCHITECTURES = "7.5;8.0;8.6;9.0;10.0+PTX;12.0"
TORCH = SpecifierSet(">=2.11")
MOST_BYTES = 100_000_000  # that PyPI takes
# Python's own link command may name folders of this machine.
LINKER = f"{os.environ.get('CXX', 'c++')} -shared -s"


def run(*command: str | Path, **variables: str) -> None:
    variables |= {"LDSHARED": LINKER, "LDCXXSHARED": LINKER}
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)


def build_libraries(architectures: str) -> None:
    folders = ["--build-lib", str(PARTS), "--build-temp", str(PARTS / "temp")]
    run(sys.executable, "setup.py", "-q", "build_ext", *folders, TORCH_CUDA_ARCH_LIST=architectures)
    if not (PARTS / "dwconv3d/libdwconv3d_cuda.so").exists():
        raise SystemExit("A wheel needs the CUDA library, which was left out for the reason above.")


def fetch_torch_releases() -> None:
    """Their headers serve every Python."""
    pip = [sys.executable, "-m", "pip"]
    listing = json.loads(subprocess.check_output([*pip, "index", "versions", "--json", "torch"]))
    for release in {Version(version).public for version in TORCH.filter(listing["versions"])}:
        if not (folder := PARTS / f"torch-{release}").exists():
            run(
                *pip,
                "install",
                "-q",
                "--no-deps",
                "--no-compile",
                "-t",
                folder,
                f"torch=={release}",
            )


def build_wheel(python: str, sdist: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "--python", python]
        options = ["--no-deps", "--no-cache-dir", "--wheel-dir", folder]
        run(*pip, "wheel", *options, sdist, DWCONV3D_WHEEL_PARTS=str(PARTS))
        (wheel,) = Path(folder).glob("*.whl")
        if (size := wheel.stat().st_size) > MOST_BYTES:
            raise SystemExit(f"{wheel.name} has {size:,} bytes, and PyPI takes {MOST_BYTES:,}.")
        torch_has = ["--exclude", "libtorch*.so", "--exclude", "libc10.so"]
        run(sys.executable, "-m", "auditwheel", "repair", *torch_has, "--wheel-dir", out, wheel)


def interpreter(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise argparse.ArgumentTypeError(f"there is no program {name}")
    return os.path.abspath(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.wheel", description=__doc__)
    parser.add_argument(
        "pythons", nargs="*", type=interpreter, default=[sys.executable], metavar="PYTHON"
    )
    parser.add_argument("--architectures", default=ARCHITECTURES, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", metavar="FOLDER")
    options = parser.parse_args()
    build_libraries(options.architectures)
    fetch_torch_releases()
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder)
        (sdist,) = Path(folder).iterdir()
        for python in options.pythons:
            build_wheel(python, sdist, options.out.resolve())
        (options.out / sdist.name).write_bytes(sdist.read_bytes())


if __name__ == "__main__":
    main()
