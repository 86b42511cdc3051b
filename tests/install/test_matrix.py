"""Every way of installing ends with a package that trains, outside the checkout.

These tests download several builds of torch. The wheel and one other compile the CUDA kernels.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

import setup
from tools import machine_code
from tools.emulator import library

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
MAIN_JOB = Path(__file__).with_name("main_job.py")
NO_NVCC = {"CUDA_HOME": "none"}
needs_toolkit = pytest.mark.skipif(
    not isinstance(setup.find_toolkit(), setup.Toolkit), reason="needs nvcc and a CUDA torch"
)


def shell(*command, cwd, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
    environment["CCACHE_BASEDIR"] = "/"  # Lets ccache, where there is one, serve every copy.
    result = subprocess.run(
        command,
        cwd=cwd,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, f"{command} failed:\n{result.stdout[-6000:]}"
    return result.stdout


def copy_of_source(folder):
    listed = shell("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


class Environment:
    """A new virtual environment."""

    def __init__(self, folder):
        self.folder = folder
        shell(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)

    def python(self, *arguments, **variables):
        return shell(self.folder / "bin/python", *arguments, cwd=self.folder, **variables)

    def borrow_packages(self):
        """Makes this environment's torch and pip visible there, which saves gigabytes."""
        (site,) = self.folder.glob("lib/python*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, *arguments, **variables):
        pip = (sys.executable, "-m", "pip", "--python", self.folder / "bin/python")
        return shell(*pip, "install", "--no-compile", *arguments, cwd=self.folder, **variables)

    def run_main_job(self):
        self.python(MAIN_JOB)


@pytest.fixture
def empty(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path / "environment")


@pytest.fixture
def with_torch(empty):
    empty.borrow_packages()
    return empty


@pytest.fixture
def source(tmp_path):
    return copy_of_source(tmp_path / "source")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """As `make wheel` builds it, once for all workers. It reuses what that has compiled."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "wheel"
    if not isinstance(setup.find_toolkit(), setup.Toolkit):
        pytest.skip("needs nvcc and a CUDA torch")
    with FileLock(f"{shared}.lock"):
        if not list(shared.glob("*.whl")):
            shell(sys.executable, "-m", "tools.wheel", "--out", shared, cwd=ROOT)
    return next(shared.glob("*.whl"))


def test_plain_pip_install_without_nvcc(with_torch, source):
    log = with_torch.install("-v", source, **NO_NVCC)
    assert "this build is CPU-only" in log
    with_torch.run_main_job()


def test_pip_install_without_build_isolation(with_torch, source):
    with_torch.install("--no-build-isolation", source, **NO_NVCC)
    with_torch.run_main_job()


def test_pip_install_from_a_git_url(with_torch, source):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        shell("git", *author, *arguments, cwd=source)
    with_torch.install(
        "--no-cache-dir", "--no-build-isolation", f"git+{source.as_uri()}", **NO_NVCC
    )
    with_torch.run_main_job()


@pytest.mark.skipif(not shutil.which("g++-11"), reason="needs Debian's g++-11")
def test_with_the_compiler_of_ubuntu_22_04(with_torch, source):
    with_torch.install("--no-build-isolation", source, CC="gcc-11", CXX="g++-11", **NO_NVCC)
    with_torch.run_main_job()
    assert "runs without Python" in with_torch.python("-m", "dwconv3d", "check")


@needs_toolkit
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_an_old_conda_toolkit_builds_for_a_newer_torch_and_gpu(with_torch, source, tmp_path):
    """It is not activated, its major version is not torch's, and it does not know the GPU."""
    home, parts = (
        tmp_path / "toolkit",
        ("nvcc-tools", "nvcc-impl", "cudart-static", "cudart-dev", "cccl"),
    )
    shell(
        "micromamba",
        "create",
        "-qyp",
        home,
        "-c",
        "conda-forge",
        *(f"cuda-{part}=12.0" for part in parts),
        cwd=tmp_path,
    )
    with_torch.install(
        "--no-build-isolation", source, CUDA_HOME=str(home), TORCH_CUDA_ARCH_LIST="12.0"
    )
    with_torch.run_main_job()
    assert "built by toolkit 12.0 for sm_90" in with_torch.python("-m", "dwconv3d")


def test_an_isolated_build_makes_the_shortcut_for_the_users_torch(empty, source):
    empty.install("torch==2.11.0", "numpy")
    empty.install(source, **NO_NVCC)
    report = empty.python("-m", "dwconv3d")
    assert "2.11.0" in report
    assert "runs without Python" in report
    empty.run_main_job()


def test_the_wheel_is_manylinux_and_holds_only_the_package(wheel):
    assert "manylinux" in wheel.name
    tops = {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert tops == {"dwconv3d", "_dwconv3d_startup.py"}


def test_the_sdist_installs(with_torch, wheel):
    with_torch.install("--no-build-isolation", *wheel.parent.glob("*.tar.gz"), **NO_NVCC)
    with_torch.run_main_job()


def test_importing_adds_little_to_importing_torch(with_torch, wheel):
    with_torch.install(wheel)
    # The importing thread's processor time does not grow with the machine's load.
    program = (
        "import time, torch; start = time.thread_time(); import dwconv3d; "
        "print(time.thread_time() - start)"
    )
    assert min(float(with_torch.python("-c", program).split()[-1]) for _ in range(3)) < 0.2


@pytest.mark.parametrize("name", ["libdwconv3d.so", "libdwconv3d_cuda.so"])
def test_the_libraries_need_only_torchs_stable_interface(wheel, tmp_path, name):
    binary = zipfile.ZipFile(wheel).extract(f"dwconv3d/{name}", tmp_path)
    lines = shell("readelf", "--dynamic", "--sections", "--wide", binary, cwd=tmp_path)
    assert ".debug_info" not in lines
    assert not any(word in lines for word in ("libc10", "python", "libcudart"))
    assert ("libtorch_cuda" in lines) == ("cuda" in name)
    assert re.findall(r"path: \[(.*)\]", lines) == ["$ORIGIN"]
    needed = shell("nm", "--dynamic", "--undefined-only", "--demangle", binary, cwd=tmp_path)
    assert not any(space in needed for space in (" c10::", " at::", " torch::", " Py", " _Py"))


@pytest.mark.parametrize("architecture", [75, 80, 86, 90, 100, 120])
def test_the_wheel_has_every_kernel_without_local_memory(wheel, tmp_path, architecture):
    binary = zipfile.ZipFile(wheel).extract("dwconv3d/libdwconv3d_cuda.so", tmp_path)
    found = machine_code.resources(Path(binary), architecture)
    assert set(library.kernel_names(found)) >= library.compiled_kernels()
    assert library.kernel_names(symbol for symbol in found if found[symbol].local_bytes) == []


# pip finds the CPU-only build through PIP_EXTRA_INDEX_URL or PIP_FIND_LINKS.
@pytest.mark.parametrize("torch", ["torch==2.11.0", "torch==2.13.0+cpu", "torch"])
def test_the_wheel_under_the_oldest_a_cpu_only_and_the_newest_torch(empty, wheel, torch):
    empty.install(torch, "numpy", wheel)
    assert empty.python("-W", "error", "-c", "import dwconv3d") == ""
    report = empty.python("-m", "dwconv3d", "check")
    assert "runs without Python" in report
    assert ("sm_75, sm_80, sm_86, sm_90, sm_100, sm_120" in report) == ("+cpu" not in torch)
    empty.run_main_job()


def test_the_wheel_under_a_later_torch_says_once_what_it_lacks(with_torch, wheel):
    with_torch.install(wheel)
    for shortcut in with_torch.folder.glob("lib/*/site-packages/dwconv3d/_eager_*"):
        shortcut.unlink()
    assert with_torch.python(MAIN_JOB).count("was not built for torch") == 1


def test_the_api_and_the_integrations_under_the_oldest_torch(empty, source):
    tools = [
        "pytest",
        "pytest-xdist",
        "expecttest",
        "cmake",
        "ninja",
        "onnx",
        "onnxruntime",
        "onnxscript",
    ]
    empty.install("torch==2.11.0", "numpy", "setuptools>=70.1", *tools)
    python = empty.folder / "bin/python"
    shell(python, "setup.py", "build_ext", "--inplace", cwd=source, **NO_NVCC)
    suites = ["tests/api", "tests/integrations"]
    shell(python, "-m", "pytest", "-q", "-n", "2", *suites, cwd=source, OMP_NUM_THREADS="1")
