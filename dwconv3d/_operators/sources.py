"""Tells what a compiled module was built from. setup.py runs this file without torch."""

import hashlib
import re
from pathlib import Path


def digest(folder: Path) -> str:
    paths = sorted(
        path for path in folder.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    )
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


def eager_name(torch_version: str) -> str:
    """Of the one module that another release of torch must not load.

    PyTorch's own builds of a release, for the CPU and for each CUDA, share their C++ interface.
    """
    return "_eager_" + re.sub(r"\W", "_", re.sub(r"\+(cpu|cu\d+)$", "", torch_version))
