"""Every way of installing ends with a package that trains, outside the checkout.

These tests download several builds of torch. The wheel and one other compile the CUDA kernels.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

import setup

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
    """Built from the sdist, in isolation, once for all workers."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "wheel"
    shared.mkdir(exist_ok=True)
    with FileLock(shared / "lock"):
        if not list(shared.glob("*.whl")):
            source = copy_of_source(shared / "source")
            shell(sys.executable, "-m", "build", "-nsxo", shared, cwd=source)
            (sdist,) = shared.glob("*.tar.gz")
            shell(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=shared)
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


def test_a_wheel_from_the_sdist(with_torch, wheel):
    with_torch.install(wheel)
    with_torch.run_main_job()
    tops = {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert tops == {"dwconv3d", "_dwconv3d_startup.py"}


def test_importing_adds_little_to_importing_torch(with_torch, wheel):
    with_torch.install(wheel)
    # The importing thread's processor time does not grow with the machine's load.
    program = (
        "import time, torch; start = time.thread_time(); import dwconv3d; "
        "print(time.thread_time() - start)"
    )
    assert min(float(with_torch.python("-c", program).split()[-1]) for _ in range(3)) < 0.2


@needs_toolkit
def test_the_modules_need_only_torchs_stable_libraries(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        modules = [archive.extract(n, tmp_path) for n in archive.namelist() if n.endswith(".so")]
    *stable, eager = sorted(modules)
    assert "_eager_" in eager
    assert len(stable) == 2
    for module in stable:
        lines = shell("readelf", "--dynamic", "--sections", "--wide", module, cwd=tmp_path)
        assert ".debug_info" not in lines
        assert not any(name in lines for name in ("libc10", "libtorch_python", "libcudart"))
        assert ("libtorch_cuda" in lines) == Path(module).name.startswith("_cuda")
        needed = shell("nm", "--dynamic", "--undefined-only", "--demangle", module, cwd=tmp_path)
        assert not any(space in needed for space in (" c10::", " at::", " torch::"))


@needs_toolkit
def test_a_cuda_wheel_under_a_cpu_torch(empty, wheel):
    # pip finds this build through PIP_EXTRA_INDEX_URL or PIP_FIND_LINKS; see docs/contributing.md.
    empty.install("torch==2.13.0+cpu", "numpy", wheel)
    assert empty.python("-W", "error", "-c", "import dwconv3d") == ""
    empty.python("-m", "dwconv3d", "check")
    empty.run_main_job()


@needs_toolkit
def test_the_oldest_torch_loads_both_modules_and_says_once_what_it_lacks(empty, wheel):
    empty.install("torch==2.11.0", "numpy", wheel)
    empty.python("-c", "import dwconv3d._cpu, dwconv3d._cuda")
    assert empty.python(MAIN_JOB).count("was not built for torch 2.11") == 1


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
