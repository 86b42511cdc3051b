"""The torch-free driver, under sanitizers and as other compilers and processors run it.

It compares random problems with a plain loop, and fails if a kernel variant is not reached.
"""

import platform
import re
import shutil
from pathlib import Path

import pytest

from dwconv3d import _cpu
from tools.cmake import built, run

CROSS = "aarch64-linux-gnu"


def build(name, target, *options):
    return built(target, *options, source=Path(__file__).parent, folder=f"cpu/{name}")


def passed_isas(*command):
    verdict, *isas = run(*command).split()
    assert verdict == "passed:"
    return isas


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.mark.ci
def test_under_address_and_undefined_behaviour_sanitizers():
    assert passed_isas(build("asan", "cpu_driver_asan"), "400") == _cpu.available_isas()


@pytest.mark.slow
def test_under_thread_sanitizer():
    # TSan's memory layout clashes with the address randomisation of recent kernels.
    command = ("setarch", "--addr-no-randomize", build("tsan", "cpu_driver_tsan"), "500")
    assert passed_isas(*command) == _cpu.available_isas()


@pytest.mark.slow
@needs("clang++")
def test_built_by_clang():
    driver = build("clang", "cpu_driver", "-DCMAKE_CXX_COMPILER=clang++")
    assert passed_isas(driver, "5000") == _cpu.available_isas()


@pytest.mark.slow
@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_on_older_x86_processors():
    driver = build("native", "cpu_driver")
    # The first has nothing beyond SSE3, and the second AVX but neither AVX2 nor FMA.
    for model in ("qemu64", "SandyBridge"):
        assert passed_isas("qemu-x86_64", "-cpu", model, driver, "200") == ["portable"]
    assert passed_isas("qemu-x86_64", "-cpu", "Haswell", driver, "200") == ["avx2", "portable"]


@pytest.mark.slow
@needs(f"{CROSS}-g++", f"{CROSS}-objdump", "qemu-aarch64")
def test_on_aarch64_and_in_neon_instructions():
    options = (f"-DCMAKE_CXX_COMPILER={CROSS}-g++", "-DCMAKE_SYSTEM_NAME=Linux")
    driver = build("aarch64", "cpu_driver", *options)
    assert passed_isas("qemu-aarch64", "-L", f"/usr/{CROSS}", driver, "500") == ["portable"]

    (kernels,) = driver.parent.rglob("portable.cpp.o")
    functions = run(f"{CROSS}-objdump", "--disassemble", "--demangle", kernels).split("\n\n")
    sweeps = [text for text in functions if re.match(r"\w+ <.*Sweeper<.*>::run\(", text)]
    assert len(sweeps) >= 30
    for text in sweeps:
        assert re.search(r"\t(fmla|fmul)\tv\d+\.4s", text), text.partition("\n")[0]
    # The gemm family adds single elements: a dot product's total, and strided cells.
    adds_elements = re.compile(r"\w+ <.*(Multiplier<.*::dot|BoxCopier<)")
    for text in functions:
        scalar = "fmadd|fmul|fcvt" if adds_elements.match(text) else "fmadd|fmul|fadd|fcvt"
        assert not re.search(rf"\t({scalar})\t[hsd]\d", text), text.partition("\n")[0]
