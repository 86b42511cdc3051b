"""Includes point down: binding -> back end -> a family's folder -> what families share -> core."""

import graphlib
import re
from pathlib import Path

import pytest

CSRC = Path(__file__).resolve().parents[2] / "csrc"
SOURCES = sorted(path.relative_to(CSRC).as_posix() for path in CSRC.rglob("*.*"))

CPU_SERVICES = tuple(f"cpu/{path.name}" for path in CSRC.glob("cpu/*.h"))
CUDA_FAMILIES = [path.name for path in CSRC.glob("cuda/families/*") if path.is_dir()]
FAMILY_SERVICES = ("cuda/common/", "cuda/plan/", "cuda/families/families.h")

# A file follows the longest key that starts its path, and may include what starts with the key, a
# listed entry or core/.
MAY_INCLUDE = {
    "core/": (),
    "cpu/simd/": ("cpu/scalar.h",),
    "cpu/instances/": ("cpu/kernels.h", "cpu/simd/", "cpu/tiled/kernels/", "cpu/gemm/kernels/"),
    **{f"cpu/{name}/kernels/": ("cpu/simd/", "cpu/loop.h") for name in ("tiled", "gemm")},
    **{f"cpu/{name}/": CPU_SERVICES for name in ("tiled", "gemm")},
    "cpu/": (),
    "cuda/platform": ("cuda/common/params.h",),
    "cuda/common/": ("cuda/platform",),
    "cuda/finish/": ("cuda/common/",),
    **{f"cuda/families/{name}/": FAMILY_SERVICES for name in CUDA_FAMILIES},
    "cuda/plan/": ("cuda/common/params.h", "cuda/finish/params.h", "cuda/families/families.h"),
    "cuda/": (),
    "binding/cpu_library": ("binding/", "cpu/"),
    "binding/cuda_library": ("binding/", "cuda/"),
    "binding/": (),
}
FRAMEWORKS = ("torch/", "ATen/", "c10/", "pybind11/", "Python.h")


def includes(source, bracket):
    return re.findall(rf'^\s*#\s*include\s*{bracket}([^">]+)', (CSRC / source).read_text(), re.M)


def is_allowed(source, header):
    if source.endswith(".cuh") and header.startswith("cuda/plan/"):
        return False
    key = max((key for key in MAY_INCLUDE if source.startswith(key)), key=len)
    return header.startswith((key, "core/", *MAY_INCLUDE[key]))


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("core/problem.h", "cpu/backend.h"),
        ("cpu/backend.cpp", "cuda/backend.h"),
        ("cuda/families/flat/kernel.cuh", "cuda/plan/plan.h"),
        ("cuda/families/flat/plan.cpp", "cuda/families/wide/params.h"),
        ("cuda/plan/plan.cpp", "cuda/families/wide/params.h"),
        ("cpu/gemm/plan.h", "cpu/tiled/plan.h"),
        ("cuda/plan/plan.cpp", "binding/tensors.h"),
        ("binding/operators.cpp", "cpu/backend.h"),
    ],
)
def test_the_rules_forbid_upward_and_sideways_includes(source, header):
    assert not is_allowed(source, header)


def test_project_includes_are_rooted_in_csrc_and_point_down():
    edges = [(source, header) for source in SOURCES for header in includes(source, '"')]
    assert edges
    assert [edge for edge in edges if edge[1] not in SOURCES or not is_allowed(*edge)] == []


def test_includes_have_no_cycle():
    graph = {source: includes(source, '"') for source in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(SOURCES)


def test_only_the_binding_sees_a_framework():
    seeing = {s for s in SOURCES if any(h.startswith(FRAMEWORKS) for h in includes(s, "<"))}
    assert {source.split("/")[0] for source in seeing} == {"binding"}


def test_the_libraries_see_no_python():
    seeing = {s for s in SOURCES if any("py" in h.lower() for h in includes(s, "<"))}
    assert {Path(source).parent.name for source in seeing} == {"python", "eager"}
