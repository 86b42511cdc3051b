"""How the build finds a toolkit and chooses architectures and jobs. Nothing is compiled."""

import os

import pytest
import torch

import setup


@pytest.fixture(autouse=True)
def cuda_13_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(os, "environ", {"PATH": os.defpath})


def script(path, body):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


KNOWN = {"12.0": [50, 61, 70, 75, 80, 86, 89, 90], "13.0": [75, 80, 86, 89, 90, 100, 120]}


def toolkit_of(home, release):
    target = f"{home}/targets/x86_64-linux"
    return setup.Toolkit(
        home, release, KNOWN.get(release, KNOWN["13.0"]), [f"{target}/include"], [f"{target}/lib"]
    )


def stand_in_nvcc(home, release):
    toolkit = toolkit_of(home, release)
    (headers,), (libraries,) = toolkit.include_dirs, toolkit.library_dirs
    lines = [f"tools, release {release}, V0", f"#$ _HERE_={home}/bin", f'#$ INCLUDES="-I{headers}"']
    lines += [f'#$ LIBRARIES= "-L{libraries}/stubs" "-L{libraries}"']
    lines += [f"compute_{number}" for number in toolkit.architectures]
    return script(home / "bin/nvcc", "\n".join(f"echo '{line}'" for line in lines))


def test_a_wrapper_script_leads_to_the_real_toolkit_and_its_folders(tmp_path):
    real = stand_in_nvcc(tmp_path / "toolkit", "13.1")
    os.environ["PATH"] = str(script(tmp_path / "local/bin/nvcc", f'exec {real} "$@"').parent)
    assert setup.find_toolkit() == toolkit_of(tmp_path / "toolkit", "13.1")


def test_the_toolkit_need_not_be_torchs(tmp_path):
    stand_in_nvcc(tmp_path, "12.0")
    os.environ["CUDA_HOME"] = str(tmp_path)
    assert setup.plan_build()[0] == toolkit_of(tmp_path, "12.0")


@pytest.mark.parametrize(("version", "is_taken"), [("2.11.0+cu126", True), ("2.10.0", False)])
def test_the_shortcut_is_for_the_torch_of_the_users_environment(
    tmp_path, monkeypatch, version, is_taken
):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"__version__ = {version!r}")
    monkeypatch.setattr(setup.sysconfig, "get_path", lambda _: str(tmp_path))
    module = setup.eager_extension(setup.users_torch())
    assert (module.name == "dwconv3d._eager_2_11_0") == is_taken
    assert (module.library_dirs == [str(tmp_path / "torch/lib")]) == is_taken


def test_a_cpu_only_build_has_a_reason(tmp_path, monkeypatch):
    os.environ["CUDA_HOME"] = str(tmp_path)
    assert "no bin/nvcc" in setup.find_toolkit()
    script(tmp_path / "bin/nvcc", "exit 1")
    assert "does not run" in setup.find_toolkit()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "without CUDA" in setup.find_toolkit()


def see_gpus(monkeypatch, *capabilities):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)


def test_architectures_come_from_the_variable_then_the_gpus_then_a_default(monkeypatch, tmp_path):
    toolkit = toolkit_of(tmp_path, "13.0")
    see_gpus(monkeypatch, (9, 0), (8, 6), (9, 0))
    assert setup.choose_architectures(toolkit) == "8.6;9.0+PTX, the visible GPUs"
    assert os.environ.pop("TORCH_CUDA_ARCH_LIST") == "8.6;9.0+PTX"
    see_gpus(monkeypatch)
    assert "TORCH_CUDA_ARCH_LIST=" in setup.choose_architectures(toolkit)
    assert os.environ["TORCH_CUDA_ARCH_LIST"] == "8.0;9.0+PTX"
    os.environ["TORCH_CUDA_ARCH_LIST"] = "7.5"
    assert setup.choose_architectures(toolkit).startswith("7.5,")


@pytest.mark.parametrize(
    ("version", "kept"), [("12.0", "7.0;7.5;9.0+PTX"), ("13.0", "7.5;10.0;10.0+PTX;12.0+PTX")]
)
def test_architectures_are_those_that_the_toolkit_knows(tmp_path, capsys, version, kept):
    os.environ["TORCH_CUDA_ARCH_LIST"] = "6.1 7.0;7.5 10.0 10.3 13.0"
    setup.choose_architectures(toolkit_of(tmp_path, version))
    assert os.environ["TORCH_CUDA_ARCH_LIST"] == kept
    assert "leaving out 6.1" in capsys.readouterr().err


@pytest.mark.parametrize(("release", "words"), [("13.0", "is too old"), ("11.8", "12.0 or newer")])
def test_an_old_gpu_or_toolkit_still_gets_the_cpu_module(monkeypatch, tmp_path, release, words):
    see_gpus(monkeypatch, (7, 0))
    os.environ["CUDA_HOME"] = str(stand_in_nvcc(tmp_path, release).parents[1])
    toolkit, message = setup.plan_build()
    assert toolkit is None
    assert "CPU-only" in message
    assert words in message


@pytest.mark.parametrize(("gibibytes", "jobs"), [(1, 1), (9, 4), (1024, 64)])
def test_jobs_are_capped_by_memory_and_cores(monkeypatch, gibibytes, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert setup.compile_jobs(gibibytes << 30) == jobs


def test_only_pytorchs_own_builds_of_a_release_share_a_shortcut():
    name = setup.SOURCES["eager_name"]
    assert name("2.13.0") == name("2.13.0+cpu") == name("2.13.0+cu126")
    others = ["2.13.0", "2.13.1", "2.13.0+rocm7.1", "2.13.0a0+git1234", "2.13.0.dev20260501+cu130"]
    assert len(set(map(name, others))) == len(others)
