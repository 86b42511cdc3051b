"""A C++ program runs an AOTInductor package of a converted model, with our library alone."""

import copy
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import cpp_extension

import dwconv3d
from dwconv3d._operators import backends
from tools.cmake import ROOT

pytestmark = pytest.mark.slow

SHAPE = (2, 4, 5, 8, 8)


def build_program(path):
    (libraries,) = cpp_extension.library_paths()
    command = ["c++", "-std=c++20", ROOT / "examples/run_package.cpp", "-o", path]
    command += [f"-I{folder}" for folder in cpp_extension.include_paths()]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries},--no-as-needed"]
    subprocess.run([*command, "-ltorch", "-ltorch_cpu", "-lc10"], check=True)
    return path


def test_a_package_runs_in_a_program_without_python(tmp_path, real_device):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv3d(4, 8, 3, padding=1, groups=4),
        nn.Tanh(),
        nn.Conv3d(8, 8, 3, padding=1, groups=8, padding_mode="reflect"),
        nn.ConvTranspose3d(8, 8, 2, stride=2, groups=8),
    )
    expected = copy.deepcopy(model).double()(torch.ones(SHAPE).double()).sum().item()
    x = torch.ones(SHAPE, device=real_device)
    exported = torch.export.export(dwconv3d.convert(model).to(real_device), (x,))
    package = torch._inductor.aoti_compile_and_package(
        exported, package_path=str(tmp_path / "model.pt2")
    )
    program = build_program(tmp_path / "run_package")
    name = "libdwconv3d_cuda.so" if real_device.type == "cuda" else "libdwconv3d.so"
    library = Path(backends.cpu.__file__).with_name(name)

    def run(library):
        command = [program, library, package, *map(str, SHAPE)]
        return subprocess.run(command, capture_output=True, text=True)

    done = run(library)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(expected, rel=1e-4)
    assert "dwconv3d::conv" in run("libm.so.6").stderr
