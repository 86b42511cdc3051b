"""Tells which C++ sources a compiled module came from. setup.py runs this file without torch."""

import hashlib
from pathlib import Path


def digest(folder: Path) -> str:
    paths = sorted(
        path for path in folder.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    )
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
