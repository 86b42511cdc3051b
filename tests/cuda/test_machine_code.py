"""What the compiler made of the kernels, read from the built module."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

from tools import machine_code
from tools.cmake import ROOT
from tools.emulator import library


@pytest.fixture(scope="module")
def binary():
    spec = importlib.util.find_spec("dwconv3d._cuda")
    if spec is None:
        pytest.skip("the CUDA module is not built")
    from dwconv3d import _cuda

    if 90 not in _cuda.architectures():
        pytest.skip("the CUDA module is not built for sm_90")
    return Path(spec.origin).with_name("libdwconv3d_cuda.so")


def test_no_kernel_uses_local_memory_and_the_emulator_has_them_all(binary):
    resources = machine_code.resources(binary, 90)
    names = dict(zip(resources, library.kernel_names(resources), strict=True))
    assert [names[symbol] for symbol, used in resources.items() if used.local_bytes] == []
    assert {name for name in names.values() if "<" in name} == library.compiled_kernels()


@pytest.fixture(scope="module")
def loops(binary):
    symbols = list(machine_code.resources(binary, 90))
    names = dict(zip(symbols, library.kernel_names(symbols), strict=True))
    marching = [symbol for symbol in symbols if names[symbol].startswith(("march", "mma"))]
    found = machine_code.main_loops(binary, 90, marching)
    assert all(found[symbol]["FFMA"] + found[symbol]["HMMA"] > 0 for symbol in marching)
    return {names[symbol]: found[symbol] for symbol in marching}


@pytest.mark.ci
def test_main_loops_stay_small_for_the_instruction_caches(loops):
    sizes = {name: loop.total() * machine_code.INSTRUCTION_BYTES for name, loop in loops.items()}
    assert {name: size for name, size in sizes.items() if size > 37 * 1024} == {}


@pytest.mark.ci
def test_a_tick_spends_little_beyond_its_products_and_its_cells(loops):
    """What is left are copies, branches and moves, which the compiler is prone to multiply."""

    def overhead(loop):
        cells = ("LDS", "STS", "PRMT", "HADD2", "F2FP", "LOP3", "FADD")
        return loop.total() - sum(loop[opcode] for opcode in ("FFMA", *cells))

    spent = {name: overhead(loop) for name, loop in loops.items() if name.startswith("march")}
    assert {name: count for name, count in spent.items() if count > 250} == {}


def test_a_main_loop_is_its_busiest_path():
    lines = [
        "MOV R0, RZ",
        "@P0 BRA 0x40",  # the loop starts here; either an unrolled copy
        "LDGSTS [R0], [R2]",
        "BRA 0x70",
        "LDGSTS [R0], [R2]",  # or a loop of them
        "LDGSTS [R0], [R2]",
        "@P1 BRA 0x40",
        "@P2 BRA 0xa0",  # either an active tap
        "FFMA R1, R1, R1, R1",
        "BRA 0xb0",
        "FADD R1, R1, R1",  # or an idle one
        "@P3 BRA 0x10",
        "EXIT",
    ]
    code = "\n".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(lines))
    assert machine_code.main_loop(code) == {"BRA": 5, "LDGSTS": 1, "FFMA": 1}


@pytest.mark.slow
def test_sm_89_compiles_without_local_memory(tmp_path):
    """The install tests read the other architectures from the wheel."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    flags = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", f"-I{ROOT / 'csrc'}", "-arch=sm_89"]
    fatbin, found = tmp_path / "a.fatbin", {}
    for source in sorted(ROOT.glob("csrc/cuda/**/*.cu")):
        subprocess.run(["nvcc", *flags, "-fatbin", source, "-o", fatbin], check=True)
        found |= machine_code.resources(fatbin, 89)
    assert len(found) >= len(library.compiled_kernels())
    assert library.kernel_names(symbol for symbol in found if found[symbol].local_bytes) == []


@pytest.mark.slow
def test_the_oldest_toolkit_compiles_every_kernel_for_the_oldest_gpu(tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, to fetch CUDA 12.0 from conda-forge")
    home = tmp_path / "toolkit"
    parts = [f"cuda-{part}=12.0" for part in ("nvcc-tools", "nvcc-impl", "cudart-dev", "cccl")]
    subprocess.run(["micromamba", "create", "-qyp", home, "-c", "conda-forge", *parts], check=True)
    (headers,) = home.glob("targets/*/include")
    for source in sorted(ROOT.glob("csrc/cuda/**/*.cu")):
        flags = ["-std=c++20", "--expt-relaxed-constexpr", f"-I{ROOT / 'csrc'}", f"-I{headers}"]
        command = [home / "bin/nvcc", *flags, "-arch=sm_70", "-c", source]
        done = subprocess.run([*command, "-o", tmp_path / "a.o"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
