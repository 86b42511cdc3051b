"""The kernels under ASan with UBSan and under TSan, and proof that each of them can fail."""

import dataclasses
import json
import os
import platform
import random
import shutil
import subprocess

import pytest
import torch

from dwconv3d._operators.plans import Plan
from tests.cuda.layers import LAYERS
from tests.support.calls import ALL, forward
from tools.cmake import built
from tools.emulator.library import call_fields
from tools.layers import make_layer

pytestmark = pytest.mark.ci


def run(program, *arguments, stdin=""):
    # Older TSan runtimes cannot live with the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"] if shutil.which("setarch") else []
    if fixed and subprocess.run([*fixed, "true"], capture_output=True).returncode != 0:
        fixed = []
    return subprocess.run(
        [*fixed, built(program), *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | {"DWCONV3D_TENSOR_CORES": "1", "TSAN_OPTIONS": "halt_on_error=1"},
    )


def check(sanitizer, calls):
    """`calls` yields (layer, dtype, channels_last, offset). Returns the families that ran."""
    lines = [
        " ".join(map(str, (90, 1, offset, *call_fields(layer, dtype, channels_last, mask))))
        for layer, dtype, channels_last, offset in calls
        for mask in (None, ALL)
    ]
    done = run(f"sanitized_{sanitizer}", stdin="\n".join(lines))
    plans = done.stdout.splitlines()
    assert done.returncode == 0, f"under the plan {plans[-1:]}:\n{done.stderr}"
    return {family for plan in plans for family in Plan.of(json.loads(plan)).families}


FAMILIES = {"march", "mma", "wide", "flat", "resident", "pointwise", "direct", "general"}


@pytest.mark.parametrize(
    ("dtype", "offset", "refusing"),
    [
        (torch.bfloat16, 0, set()),
        pytest.param(torch.float16, 1, {"flat"}, marks=pytest.mark.slow),
        pytest.param(torch.float32, 0, {"mma"}, marks=pytest.mark.slow),
    ],
)
def test_no_overrun_or_undefined_behaviour(dtype, offset, refusing):
    layers = list(LAYERS.values())
    calls = [(layer, dtype, last, offset) for layer in layers for last in (False, True)]
    others = [(torch.float32, 0), (torch.float32, 1), (torch.float16, 1), (torch.float64, 0)]
    calls += [(layers[0], d, last, skip) for d, skip in others for last in (False, True)]
    assert check("asan", calls) >= FAMILIES - refusing


def extreme_layer(rng):
    """A tuned geometry with a few numbers near a power of two, up to the limits."""

    def number():
        return min(2 ** rng.randrange(29) + rng.randrange(-1, 2), 2**28) or 1

    base = rng.choice(list(LAYERS.values()))
    changes = {"transposed": rng.random() < 0.3 and not base.padding_mode}
    for name in rng.sample(["shape", "shape", "kernel", "stride", "dilation", "padding"], 3):
        values = list(changes.get(name, getattr(base, name)))
        values[rng.randrange(len(values))] = (number(), number()) if name == "padding" else number()
        changes[name] = tuple(values)
    return dataclasses.replace(base, **changes)


@pytest.mark.parametrize("count", [400, pytest.param(3000, marks=pytest.mark.slow)])
def test_planning_overflows_nothing_at_the_limits(count):
    rng, lines = random.Random(0), []
    while len(lines) < count:
        layer = extreme_layer(rng)
        try:
            operands = (
                torch.empty(shape, device="meta") for shape in (layer.shape, layer.weight_shape)
            )
            state = torch.empty(layer.state_shape, device="meta") if layer.has_state else None
            forward(layer, (*operands, None, None, state), False)
        except RuntimeError:
            continue
        fields = call_fields(layer, torch.float16, rng.random() < 0.5, rng.choice([None, ALL]))
        lines.append(" ".join(map(str, (90, 132, 0, *fields))))
    done = run("sanitized_asan", "plan", stdin="\n".join(lines))
    assert (done.returncode, done.stderr) == (0, "")
    assert len(done.stdout.splitlines()) == len(lines)


def test_no_data_race():
    calls = [
        (make_layer((3, 4, 2, 16, 16), 3), torch.float32, False, 0),
        (make_layer((1, 16, 4, 7, 7), 3), torch.bfloat16, True, 1),
        (make_layer((1, 16, 4, 6, 8), 3, 2), torch.float16, True, 0),
        (make_layer((1, 2, 3, 17, 17), 5), torch.bfloat16, False, 0),
        (make_layer((1, 1, 5, 12, 12), (2, 9, 9)), torch.float32, False, 0),
        (make_layer((3, 8, 9, 7, 7), 3), torch.float16, False, 0),
        (make_layer((2, 3, 3, 4, 8), 1, multiplier=4), torch.float32, True, 0),
        (make_layer((2, 3, 4, 7, 14), 3, multiplier=3), torch.bfloat16, False, 0),
        (make_layer((1, 2, 9, 10, 19), 5, 4), torch.bfloat16, False, 0),
        (make_layer((3, 8, 2, 18, 8), 3), torch.bfloat16, True, 0),
        (make_layer((1, 2, 2, 5, 8), 5, 2, transposed=True), torch.bfloat16, False, 0),
        (make_layer((9, 8, 3, 2, 2), 3), torch.bfloat16, False, 0),
        (make_layer((2, 3, 3, 9, 7), 3, padding_mode=(2, 2, 2)), torch.bfloat16, False, 0),
        (
            make_layer(
                (1, 8, 1, 8, 6), 3, padding=((2, 0), 1, 1), padding_mode=(0, 1, 1), has_state=True
            ),
            torch.bfloat16,
            True,
            0,
        ),
    ]
    assert check("tsan", calls) == FAMILIES


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        ("asan", "missing-barrier", "wrong result"),
        ("tsan", "missing-barrier", "data race"),
        ("tsan", "benign-race", "data race"),
        ("asan", "missing-wait", "wrong result"),
        ("asan", "missing-commit", "wrong result"),
        ("tsan", "missing-wait", "data race"),
        ("asan", "global-overrun", "heap-buffer-overflow"),
        ("asan", "shared-overrun", "shared memory overrun"),
        ("asan", "misaligned-load", "misaligned access"),
        ("asan", "divergent-barrier", "disagree on a barrier"),
        ("asan", "partial-shuffle", "needs all 32 lanes"),
        ("asan", "colliding-blocks", "written by another block"),
        ("asan", "huge-grid", "blocks is invalid"),
        ("asan", "huge-block", "threads is invalid"),
        ("asan", "no-opt-in", "exceed the kernel's limit"),
        ("asan", "opt-in-elsewhere", "exceed the kernel's limit"),
        ("asan", "opt-in-too-large", "cannot give a block"),
    ],
)
def test_a_planted_fault_is_caught(sanitizer, fault, report):
    done = run(f"planted_{sanitizer}", fault)
    assert done.returncode != 0
    assert report in done.stderr


@pytest.mark.parametrize("sanitizer", ["asan", "tsan"])
def test_the_kernel_without_a_fault_passes(sanitizer):
    done = run(f"planted_{sanitizer}")
    assert (done.returncode, done.stderr) == (0, "")
