"""Builds the CPU back end, and the CUDA one whenever nvcc and a CUDA torch are present.

Each is a library without Python, under a thin module. They are two because the CUDA one links
libtorch_cuda, which a CPU-only torch lacks. A further module keeps eager calls out of Python; it
serves one release of torch alone, and may fail to build.
"""

import functools
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.torch_version import TorchVersion
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
SOURCES = runpy.run_path(str(ROOT / "dwconv3d/_operators/sources.py"))
CPU_MODULE, CUDA_MODULE = "dwconv3d._cpu", "dwconv3d._cuda"
LIBRARIES = {CPU_MODULE: "libdwconv3d.so", CUDA_MODULE: "libdwconv3d_cuda.so"}
# From tools/wheel.py: a folder with the libraries ready built, and every release of torch.
WHEEL_PARTS = os.environ.get("DWCONV3D_WHEEL_PARTS")
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"  # The PTX lets the driver compile it for any newer GPU.
OLDEST_TOOLKIT = 12  # for C++20
OLDEST_GPU = 70
BYTES_PER_JOB = 2 << 30

# The stable ABI of torch 2.10, so that one binary loads under every later release.
COMMON_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
# Python's own flags come first and ask for debug info and wrapping arithmetic; these undo both.
HOST_FLAGS = [
    "-g0",
    "-fno-wrapv",
    "-fstrict-overflow",
    "-ffp-contract=fast",
    "-fvisibility=hidden",
    "-Wno-psabi",
]
NVCC_FLAGS = [
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fvisibility=hidden",
    "-Xfatbin=-compress-all",
]


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    architectures: list[int]  # that it compiles for: 90 for 9.0
    # Conda keeps these under `targets/`, where torch does not look.
    include_dirs: list[str]
    library_dirs: list[str]


def say(message: str) -> None:
    print(f"dwconv3d: {message}", file=sys.stderr, flush=True)


def major(version: object) -> int:
    return int(str(version).split(".")[0])


def find_toolkit() -> Toolkit | str:
    """The CUDA toolkit to build with, or the reason why the build is CPU-only."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        nvcc = shutil.which("nvcc", path=Path(chosen, "bin"))
        if nvcc is None:
            return f"CUDA_HOME is {chosen}, which has no bin/nvcc"
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        if nvcc is None:
            return "nvcc is neither on PATH nor in /usr/local/cuda/bin, and CUDA_HOME is not set"

    def ask(*arguments: str) -> str:
        return subprocess.check_output([nvcc, *arguments], stderr=subprocess.STDOUT, text=True)

    try:
        release = re.search(r"release (\d+\.\d+)", ask("--version"))
        # The nvcc on PATH may be a wrapper script far from its toolkit; a dry run names the places.
        settings = ask("--dryrun", "-x", "cu", "-E", os.devnull)
        known = re.findall(r"compute_(\d+)", ask("--list-gpu-arch"))
    except (OSError, subprocess.CalledProcessError) as error:
        return f"{nvcc} does not run: {error}"
    if release is None:
        return f"{nvcc} --version names no CUDA release"
    if major(release[1]) < OLDEST_TOOLKIT:
        return f"{nvcc} is CUDA {release[1]}, and the kernels need {OLDEST_TOOLKIT}.0 or newer"
    here = re.search(r"^#\$ _HERE_=(.+)$", settings, re.M)
    binaries = Path(here[1].strip()) if here else Path(nvcc).resolve().parent
    includes, libraries = (sorted(set(re.findall(f'"-{flag}(.+?)"', settings))) for flag in "IL")
    libraries = [folder for folder in libraries if Path(folder).name != "stubs"]
    return Toolkit(binaries.parent, release[1], sorted(map(int, known)), includes, libraries)


def wanted_architectures() -> tuple[list[str], str]:
    """As entries of TORCH_CUDA_ARCH_LIST, and where they come from."""
    chosen = os.environ.get("TORCH_CUDA_ARCH_LIST")
    if chosen and chosen != "native":
        return chosen.replace(";", " ").split(), "from TORCH_CUDA_ARCH_LIST"
    if torch.cuda.is_available():
        found = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
        *older, newest = ("{}.{}".format(*capability) for capability in sorted(found))
        return [*older, f"{newest}+PTX"], "the visible GPUs"
    hint = 'as no GPU is visible; to choose, set for example TORCH_CUDA_ARCH_LIST="7.5;10.0"'
    return DEFAULT_ARCHITECTURES.split(";"), hint


def compilable(entry: str, toolkit: Toolkit) -> str | None:
    """For a GPU that the toolkit does not know, the nearest older one's PTX. None if too old."""
    if (number := re.match(r"(\d+)\.(\d)", entry)) is None:
        return entry  # a name, which torch resolves
    wanted = int(number[1] + number[2])
    nearest = max((a for a in toolkit.architectures if OLDEST_GPU <= a <= wanted), default=None)
    if nearest == wanted:
        return entry
    if nearest is None:
        say(f"leaving out {entry}, which is too old for the kernels or for CUDA {toolkit.version}")
        return None
    say(f"CUDA {toolkit.version} does not know {entry}, whose driver will have to compile PTX")
    return f"{nearest / 10}+PTX"


def choose_architectures(toolkit: Toolkit) -> str | None:
    """Tells torch's build which GPUs to compile for, and returns that in words; None for none."""
    wanted, origin = wanted_architectures()
    kept = ";".join(dict.fromkeys(filter(None, (compilable(entry, toolkit) for entry in wanted))))
    os.environ["TORCH_CUDA_ARCH_LIST"] = kept
    return f"{kept}, {origin}" if kept else None


def plan_build() -> tuple[Toolkit | None, str]:
    """The toolkit, if the CUDA module is to be built, and what to tell the user."""
    toolkit = find_toolkit()
    if isinstance(toolkit, str):
        return None, f"this build is CPU-only: {toolkit}"
    if (architectures := choose_architectures(toolkit)) is None:
        return None, "this build is CPU-only: every GPU that it would be for is too old"
    return toolkit, f"building with CUDA {toolkit.version} in {toolkit.home}, for {architectures}"


def usable_memory() -> int:
    """Bytes that compilers may take: what is available, within a container's limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path, pattern, unit in (
        (Path("/proc/meminfo"), r"MemAvailable:\s+(\d+) kB", 1024),
        (Path("/sys/fs/cgroup/memory.max"), r"(\d+)", 1),
        (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), r"(\d+)", 1),
    ):
        if os.access(path, os.R_OK) and (found := re.search(pattern, path.read_text())):
            limits.append(int(found[1]) * unit)
    return min(limits)


def compile_jobs(memory: int) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores, memory // BYTES_PER_JOB))


def sources(backend: str) -> list[str]:
    """Kernels come first, because they compile longest, and the thin module last."""
    patterns = [f"{backend}/**/*.cu", f"{backend}/**/*.cpp", "core/*.cpp"]
    found = [path for pattern in patterns for path in sorted((ROOT / "csrc").glob(pattern))]
    binding = ["schemas"] * (backend == "cpu")
    binding += [f"{backend}_library", "operators", "tensors", f"python/{backend}_module"]
    return [p.relative_to(ROOT).as_posix() for p in found] + [
        f"csrc/binding/{n}.cpp" for n in binding
    ]


def extension(backend: str) -> Extension:
    # CppExtension would also link torch_python and c10, which have no stable ABI.
    return Extension(
        f"dwconv3d._{backend}",
        sources(backend),
        include_dirs=[str(ROOT / "csrc"), *cpp_extension.include_paths()],
        library_dirs=cpp_extension.library_paths(),
        libraries=["torch_cpu"],
        extra_compile_args={
            "cxx": COMMON_FLAGS + HOST_FLAGS,
            "nvcc": COMMON_FLAGS + NVCC_FLAGS,
        },
        language="c++",
    )


def cuda_extension(toolkit: Toolkit) -> Extension:
    cpp_extension.CUDA_HOME = str(toolkit.home)
    module = extension("cuda")
    module.define_macros.append(("USE_CUDA", None))
    module.include_dirs = (
        toolkit.include_dirs + cpp_extension.include_paths("cuda") + module.include_dirs
    )
    module.library_dirs = toolkit.library_dirs + cpp_extension.library_paths("cuda")
    module.libraries += ["torch_cuda", "cudart_static", "dl", "rt", "pthread"]
    module.extra_link_args += [
        "-Wl,--exclude-libs,libcudart_static.a",
        # It names no symbol of the other library, but needs its schemas.
        f"-Wl,--no-as-needed,-l:{LIBRARIES[CPU_MODULE]}",
    ]
    return module


def version_of(home: Path) -> str:
    return str(runpy.run_path(str(home / "version.py"))["__version__"])


def users_torch() -> Path:
    """The folder of the torch that the package will run with.

    pip's isolated build imports the newest release, but its interpreter is still the user's.
    """
    home = Path(sysconfig.get_path("platlib"), "torch")
    # pip is about to replace an older one.
    is_supported = (home / "version.py").exists() and TorchVersion(version_of(home)) >= "2.11"
    return home if is_supported else Path(torch.__file__).parent


def eager_extension(home: Path) -> Extension:
    headers = home / "include"
    return Extension(
        f"dwconv3d.{SOURCES['eager_name'](version_of(home))}",
        ["csrc/binding/eager/module.cpp"],
        include_dirs=[str(ROOT / "csrc"), str(headers), str(headers / "torch/csrc/api/include")],
        library_dirs=[str(home / "lib")],
        libraries=["torch_python", "torch_cpu", "c10"],
        extra_compile_args={"cxx": ["-std=c++20", "-O2", "-DNDEBUG", *HOST_FLAGS]},
        language="c++",
        optional=not WHEEL_PARTS,
    )


def write_digest(path: Path) -> str:
    """A source file by which the package knows whether a binary is its own."""
    digest = SOURCES["digest"](ROOT / "csrc")
    text = f"""#include "binding/queries.h"
const char* dwconv3d::binding::cpu_queries::source_digest() {{ return "{digest}"; }}
"""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)


class Build(cpp_extension.BuildExtension):
    def run(self) -> None:
        if self.inplace:  # torch finds _dwconv3d_startup.py by the package's metadata.
            self.run_command("egg_info")
        super().run()

    def finalize_options(self) -> None:
        # Metadata and sdists need no toolkit, so the CUDA module joins only here.
        modules = self.distribution.ext_modules or []
        is_missing = all(module.name != CUDA_MODULE for module in modules)
        if is_missing and isinstance(toolkit := find_toolkit(), Toolkit):
            modules.append(cuda_extension(toolkit))
        super().finalize_options()

    def library_of(self, name: str) -> Path:
        return Path(self.build_lib, "dwconv3d", LIBRARIES[name])

    def build_extensions(self) -> None:
        if not WHEEL_PARTS:
            toolkit, message = plan_build()
            say(message)
            if toolkit is None:
                self.extensions[:] = [e for e in self.extensions if e.name != CUDA_MODULE]
                # An earlier build's files would otherwise go into this wheel.
                Path(self.get_ext_fullpath(CUDA_MODULE)).unlink(missing_ok=True)
                self.library_of(CUDA_MODULE).unlink(missing_ok=True)
        # torch insists on its own major version of CUDA. Our library has its runtime inside, and
        # shares only the driver's context, streams and addresses with torch's.
        cpp_extension._check_cuda_version = lambda *_: None
        os.environ.setdefault("MAX_JOBS", str(compile_jobs(usable_memory())))
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        # The modules share sources but not flags. In one folder, each would undo the other's work.
        shared: str = self.build_temp  # type: ignore[has-type]
        self.build_temp = os.path.join(shared, ext.name)
        try:
            if ext.name in LIBRARIES:
                self.build_backend(ext)
            else:
                super().build_extension(ext)
        except RuntimeError:  # How ninja's failures arrive.
            if not ext.optional:
                raise
            Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)  # an earlier build's
            say(f"leaving out {ext.name}, a shortcut that does not compile with this torch")
        finally:
            self.build_temp = shared

    def build_backend(self, ext: Extension) -> None:
        library, files = self.library_of(ext.name), list(ext.sources)
        library.parent.mkdir(parents=True, exist_ok=True)
        if WHEEL_PARTS:
            shutil.copy(Path(WHEEL_PARTS, "dwconv3d", library.name), library)
            files = files[-1:]
        elif ext.name == CPU_MODULE:
            files.insert(0, write_digest(Path(self.build_temp).with_name("digest.cpp")))
        *objects, module = self.compiler.compile(
            files,
            self.build_temp,
            ext.define_macros,
            ext.include_dirs,
            extra_postargs=ext.extra_compile_args,
        )
        link = functools.partial(
            self.compiler.link_shared_object, runtime_library_dirs=["$ORIGIN"], target_lang="c++"
        )
        if objects:
            link(
                objects,
                str(library),
                libraries=ext.libraries,
                library_dirs=[str(library.parent), *ext.library_dirs],
                extra_postargs=[f"-Wl,-soname,{library.name}", *ext.extra_link_args],
            )
        link([module, str(library)], self.get_ext_fullpath(ext.name))

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        for name in LIBRARIES.keys() & {ext.name for ext in self.extensions}:
            self.copy_file(self.library_of(name), ROOT / "dwconv3d")


def extensions() -> list[Extension]:
    if not WHEEL_PARTS:
        return [extension("cpu"), eager_extension(users_torch())]
    releases = sorted(Path(WHEEL_PARTS).glob("torch-*/torch"))
    return [extension("cpu"), extension("cuda"), *map(eager_extension, releases)]


if __name__ == "__main__":
    # Finds the ninja of an environment that is not activated.
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    # No spelling of the licence in pyproject.toml suits setuptools both before and after 77.
    setup(license="MIT", ext_modules=extensions(), cmdclass={"build_ext": Build})
