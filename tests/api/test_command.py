"""`python -m dwconv3d`."""

import contextlib
import functools
import itertools
import os
import types

import pytest
import torch

import dwconv3d
from dwconv3d.__main__ import main
from dwconv3d._diagnostics import check
from dwconv3d._diagnostics.check_cases import CASES, REAL_CASES, Case
from dwconv3d._diagnostics.versions import versions
from dwconv3d._operators import backends, ops
from tests.api.twins import run_python
from tools.emulator import library
from tools.emulator.backend import emulated
from tools.layers import load_layers


@pytest.mark.ci
def test_the_check_passes_and_reports_the_build():
    result = run_python("-m", "dwconv3d", "check")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    for words in (
        dwconv3d.__version__,
        torch.__version__,
        f"{backends.cpu.isa()} in use",
        "calls  ok",
    ):
        assert words in result.stdout
    assert result.stdout.endswith("passed\n")


def test_without_a_command_nothing_is_checked(capsys):
    assert main([]) == 0
    assert "calls" not in (printed := capsys.readouterr().out)
    assert "runs without Python" in printed


def test_an_unknown_command_or_instruction_set_is_refused(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["chek"])
    monkeypatch.setenv("DWCONV3D_CPU_ISA", "mmx")
    assert main([]) == 1
    assert "DWCONV3D_CPU_ISA" in capsys.readouterr().err


def one_wrong_element(dw):
    dw.view(-1)[-1] += 1


def launch_failure(dw):
    raise RuntimeError("an illegal memory access")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (one_wrong_element, "1 of dw's 216 elements are wrong"),
        (lambda dw: dw.copy_(dw.half()), "dw has a relative error of"),
        (lambda dw: dw.fill_(torch.nan), "relative error of nan"),
        (launch_failure, "an illegal memory access"),
    ],
)
def test_a_mismatch_fails_the_check(monkeypatch, capsys, spoil, words):
    def spoiled(*arguments):
        dx, dw, db = torch.ops.dwconv3d.conv_backward(*arguments)
        if dw is not None:
            spoil(dw)
        return dx, dw, db

    monkeypatch.setattr(check, "CASES", [Case((1, 8, 3, 4, 5), 3)])
    monkeypatch.setattr(ops, "conv_backward", spoiled)
    assert main(["check"]) == 1
    assert words in capsys.readouterr().out
    assert "DWCONV3D_TENSOR_CORES" not in os.environ


def real_layers():
    for layer in load_layers():
        names = ("shape", "kernel", "stride", "padding", "dilation", "multiplier", "transposed")
        yield Case(*(getattr(layer, name) for name in names))


def test_a_gpu_that_cannot_be_checked_fails_the_check(monkeypatch, capsys):
    monkeypatch.setattr(check, "CASES", CASES[:1])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 1
    assert "NOT CHECKED: torch cannot use this GPU\nFAILED\n" in capsys.readouterr().out

    monkeypatch.delenv("DWCONV3D_STRICT")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(backends, "cuda", None)
    monkeypatch.setattr(backends, "cuda_absence", "built without CUDA")
    assert not check.check()
    assert "cuda:0  NOT CHECKED: built without CUDA" in capsys.readouterr().out


def see_gpus(monkeypatch, *capabilities, **module):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "A card")
    built = {"architectures": lambda: [80, 90], "toolkit_version": lambda: 13000}
    monkeypatch.setattr(backends, "cuda", types.SimpleNamespace(**built, **module))


def test_the_versions_judge_each_gpu_without_loading_on_it(monkeypatch):
    see_gpus(monkeypatch, (7, 5), (8, 6), (12, 0))
    lines = dict(versions())
    assert "sm_75: the build has no code for it; set TORCH_CUDA_ARCH_LIST=7.5" in lines["cuda:0"]
    assert lines["cuda:1"].endswith("sm_86: the build has its machine code")
    assert "can compile its PTX; set TORCH_CUDA_ARCH_LIST=12.0" in lines["cuda:2"]


@pytest.mark.gpu
def test_the_versions_open_no_context():
    program = """
import torch, dwconv3d.__main__
def contexts():
    return [torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count())]
before = contexts()
assert dwconv3d.__main__.main([]) == 0 and contexts() == before
"""
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr


def test_a_full_gpu_is_named_and_the_others_are_checked(monkeypatch, capsys):
    see_gpus(
        monkeypatch, (9, 0), (9, 0), load_error=["cudaErrorMemoryAllocation", None].__getitem__
    )
    devices = []
    monkeypatch.setattr(check, "check_device", lambda device, _: not devices.append(str(device)))
    assert main(["check"]) == 1
    assert devices == ["cpu", "cuda:1"]
    assert "cuda:0  NOT CHECKED: dwconv3d: CUDA out of memory" in capsys.readouterr().out


def test_the_check_fails_if_a_device_has_tensor_cores_and_they_did_not_run(monkeypatch, capsys):
    monkeypatch.setattr(check, "_has_tensor_cores", lambda device: True)
    assert not check.check_device(torch.device("cpu"), [Case((1, 2, 3, 6, 6), 5)])
    assert "NOT CHECKED: no tensor cores ran" in capsys.readouterr().out


def emulator_plans(
    device, dtype, shape, weight_shape, geometry, mask, _=True, has_state=False, gpu=library.H100
):
    fields = library.raw_fields(
        shape, weight_shape, geometry, dtype, dtype, mask, has_state and mask is None
    )
    return library.plans(fields, gpu)


def planned(plans, cases, pick):
    """Each plan that `pick` takes, with its dtype and layout."""
    for case, dtype, last in itertools.product(cases, ops.DTYPES, (False, True)):
        seen = set()
        call = (torch.device("cpu"), dtype, case.shape, case.weight_shape, case.in_layout(last))
        with check.tensor_cores(True):
            for mask in check._PASSES:
                for plan in pick(plans(*call, mask, True, case.has_state), seen):
                    yield plan, dtype, last


def checked(legal, seen):
    return check.worth_running(legal, seen).values()


def test_the_check_reaches_every_cpu_family_that_a_real_layer_does():
    def families(cases, pick):
        found = planned(backends.plans, cases, pick)
        return {(family, *rest) for plan, *rest in found for family in plan.families}

    assert families(real_layers(), lambda legal, _: legal[:1]) <= families(CASES, checked)


@pytest.mark.ci
@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_the_check_plans_every_march_mma_and_general_instance(architecture):
    plans = functools.partial(emulator_plans, gpu=library.Gpu(architecture))
    types = dict(zip(ops.DTYPES, ("float", "Half", "BFloat16", "double"), strict=True))
    reached = set()
    for plan, dtype, _ in planned(plans, CASES, checked):
        for family, instance, *_ in (launch.kernel for launch in plan.launches):
            if family in ("march", "mma"):
                reached.add(f"{family}<{instance}, {types[dtype]}>")
            elif family == "general":
                reached.add(f"general<{(1, 2, 4, 7, 11, 16)[instance]}, {types[dtype]}>")
    compiled = {name.replace("dwconv3d::", "") for name in library.compiled_kernels()}
    assert reached == {name for name in compiled if name.startswith(("march", "mma", "general"))}


@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_the_real_layers_opt_in_to_shared_memory_and_probe_the_tensor_cores(architecture):
    legal = functools.partial(emulator_plans, gpu=library.Gpu(architecture))
    plans = [
        plan
        for plan, *_ in planned(legal, REAL_CASES, lambda all, _: check._real_plans(all).values())
    ]
    launches = [launch for plan in plans for launch in plan.launches]
    assert max(launch.figures["shared_bytes"] for launch in launches) > 48 * 1024
    assert any(launch.family == "mma" for launch in launches)


@pytest.mark.slow
def test_every_cuda_kernel_runs_and_passes_the_check_on_the_emulator(monkeypatch):
    symbols = set()

    @contextlib.contextmanager
    def forced(index):
        with emulated(library.Gpu(plan=index)) as ran:
            yield
        symbols.update(ran)

    monkeypatch.setattr(backends, "plans", emulator_plans)
    monkeypatch.setattr(check, "forced_plan", forced)
    assert check.check_device(torch.device("cpu"), CASES)
    assert set(library.kernel_names(symbols)) == library.compiled_kernels()
