"""Loads libdwconv3d.so, which defines the operators and has their CPU kernels."""

import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

from . import sources


def _load_cpu() -> ModuleType:
    # In a clone after `pip install .`, Python finds the source folder first, which has no compiled
    # modules. The installed copy's will do, if they came from the same sources.
    borrows = importlib.util.find_spec("dwconv3d._cpu") is None
    if borrows:
        package = sys.modules["dwconv3d"]
        package.__path__ = pkgutil.extend_path(package.__path__, "dwconv3d")
    try:
        module = importlib.import_module("dwconv3d._cpu")
    except ImportError as error:
        raise ImportError(
            f"dwconv3d's compiled kernels did not load ({error}). Run `pip install .` in its "
            "source folder. It needs torch 2.11 or newer."
        ) from error
    clone = Path(__file__).parents[2]
    if borrows and getattr(module, "source_digest", str)() != sources.digest(clone / "csrc"):
        raise ImportError(
            f"dwconv3d's Python code is that of {clone}, but {module.__file__} was built from "
            "other sources. Run `pip install .` in that folder, or start Python outside it."
        )
    return module


cpu = _load_cpu()
