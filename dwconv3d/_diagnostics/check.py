"""`python -m dwconv3d check`: every kernel, on every device present, against float64."""

import itertools
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .._operators import backends, ops
from .._operators.geometry import output_shape
from .._operators.plans import Plan
from .check_cases import CASES, REAL_CASES, Case
from .reference import BOUNDS, Reference

# The forward pass, then the fused backward and each of its halves.
_PASSES = (None, (True, True, True), (True, False, False), (False, True, True))


@contextmanager
def tensor_cores(enabled: bool | None) -> Iterator[None]:
    previous = os.environ.get("DWCONV3D_TENSOR_CORES")
    os.environ["DWCONV3D_TENSOR_CORES"] = "" if enabled is None else str(int(enabled))
    try:
        yield
    finally:
        del os.environ["DWCONV3D_TENSOR_CORES"]
        if previous is not None:
            os.environ["DWCONV3D_TENSOR_CORES"] = previous


def worth_running(plans: Sequence[Plan], seen: set[object]) -> dict[int, Plan]:
    """By index: the chosen plan, and each other that has a kernel not `seen` yet, which it adds."""
    chosen = {}
    for index, plan in enumerate(plans):
        kernels = {launch.kernel for launch in plan.launches}
        if index == 0 or kernels - seen:
            chosen[index] = plan
            seen |= kernels
    return chosen


def _real_plans(plans: Sequence[Plan]) -> dict[int, Plan]:
    """The chosen plan, and the first on tensor cores alone, which some cards never choose."""
    first = next((index for index, plan in enumerate(plans) if plan.families == {"mma"}), 0)
    return {index: plans[index] for index in (0, first)}


@contextmanager
def forced_plan(index: int) -> Iterator[None]:
    if index == 0 or backends.cuda is None:
        yield
        return
    backends.cuda.force_plan(index)
    try:
        yield
    finally:
        backends.cuda.force_plan(-1)


def _problem(case: Case, exact: bool, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """x, weight, bias, dy and any state, in values that all dtypes hold; then y, dx, dw and db."""
    generator = torch.Generator().manual_seed(0)
    shape = output_shape(case.shape, case.weight_shape, *case.geometry)
    shapes = [case.shape, case.weight_shape, shape[1:2], shape]
    shapes += [(*case.shape[:2], case.geometry[1][0], *case.shape[3:])] * case.has_state
    # Sums of small integers are exact in any order. The fractions fill bfloat16's eight bits, so
    # that their sums are not, and are mostly positive, so that the sums do not cancel.
    low, high, unit = (-3, 4, 1) if exact else (-128, 256, 1 / 256)
    operands = [
        torch.randint(low, high, size, generator=generator).double() * unit for size in shapes
    ]
    operands = [tensor.to(device) for tensor in operands]
    reference = Reference(operands[:4], case.in_layout(False), True, *operands[4:])
    return operands, list(reference.expected.values())


def _run(
    case: Case, operands: Sequence[Tensor], last: bool, mask: Sequence[bool] | None
) -> list[Tensor | None]:
    x, weight, bias, dy, *state = operands
    geometry = case.in_layout(last)
    if mask is None:
        return [
            ops.any_conv(x, weight, bias, *ops.conv_options(geometry, *state)),
            None,
            None,
            None,
        ]
    sizes = case.multiplier, case.shape[2:]
    return [None, *ops.any_backward(dy, x, weight, *sizes, *geometry, *mask)]


def _faults(
    results: Sequence[Tensor | None], expected: Sequence[Tensor], exact: bool
) -> Iterator[str]:
    for name, result, right in zip(("y", "dx", "dw", "db"), results, expected, strict=True):
        if result is None:
            continue
        result = result.to(right.device)
        if exact:
            if wrong := int((result != right.to(result.dtype)).sum()):
                yield f"{wrong} of {name}'s {right.numel()} elements are wrong"
        elif not (error := (result - right).norm() / right.norm()) <= BOUNDS[result.dtype]:
            yield f"{name} has a relative error of {error:.2g}"


def _calls(
    operands: Sequence[Tensor], device: torch.device, exact: bool
) -> Iterator[tuple[list[Tensor], bool]]:
    """The operands in each dtype and layout."""
    for dtype, last in itertools.product(ops.DTYPES, (False, True)):
        layout = torch.channels_last_3d if last else torch.contiguous_format
        # One round takes the float32 parameters that autocast gives to 16-bit calls.
        wide = torch.float32 if dtype in ops.HALF_DTYPES and exact else dtype
        x, *rest = (t.to(device, dtype, memory_format=layout) for t in (operands[0], *operands[3:]))
        yield [x, operands[1].to(device, wide), operands[2].to(device, wide), *rest], last


def _check_case(case: Case, device: torch.device, real: bool) -> Iterator[tuple[Plan, str | None]]:
    """Each call's plan, and what was wrong with its results, if anything."""
    # The dw of a real layer's fractions would overflow float16.
    for exact in (True,) if real else (True, False):
        operands, expected = _problem(case, exact, device if real else torch.device("cpu"))
        for tensors, last in _calls(operands, device, exact):
            x, weight = tensors[:2]
            seen: set[object] = set()
            for mask in _PASSES[:2] if real else _PASSES:
                plans = backends.plans(
                    x.device,
                    x.dtype,
                    x.shape,
                    weight.shape,
                    case.in_layout(last),
                    mask,
                    True,
                    case.has_state,
                )
                chosen = _real_plans(plans) if real else worth_running(plans, seen)
                for index, plan in chosen.items():
                    try:
                        with forced_plan(index):
                            results = _run(case, tensors, last, mask)
                        fault = "; ".join(_faults(results, expected, exact))
                    except RuntimeError as error:
                        fault = str(error)
                    call = f"{ops.dtype_name(x.dtype)} {'NDHWC' if last else 'NCDHW'} {case}"
                    yield plan, f"{call}\n    {plan}\n    {fault}" if fault else None


def _has_tensor_cores(device: torch.device) -> bool:
    cuda = backends.cuda
    return device.type == "cuda" and cuda is not None and cuda.has_tensor_cores(device.index)


def check_device(device: torch.device, cases: Sequence[Case]) -> bool:
    """Prints its progress and each mismatch, then a line for each kernel family that ran."""
    calls: Counter[str] = Counter()
    failures: Counter[str] = Counter()
    line_end = "\r" if sys.stdout.isatty() else "\n"
    for index, case in enumerate(cases, 1):
        print(f"[{index}/{len(cases)}] {device}", end=line_end, flush=True)
        # With the switch unset, a plan on tensor cores runs only after their probe, even if forced.
        with tensor_cores(None), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*failed their probe")
            for plan, fault in _check_case(case, device, case in REAL_CASES):
                calls.update(plan.families)
                if fault is not None:
                    failures.update(plan.families)
                    print(f"MISMATCH on {device}: {fault}", flush=True)
    if not calls["mma"] and _has_tensor_cores(device):
        failures["mma"] += 1
        print(f"{device!s:<8}NOT CHECKED: no tensor cores ran", flush=True)
    for family in sorted(calls | failures):
        verdict = f"{failures[family]} FAILED" if failures[family] else "ok"
        print(f"{device!s:<8}{family:<12}{calls[family]:>5} calls  {verdict}", flush=True)
    return not failures


def _check_gpu(index: int) -> bool:
    device = torch.device("cuda", index)
    try:
        usable = torch.cuda.is_available()
        reason = backends.cuda_obstacle(index) if usable else "torch cannot use this GPU"
        if reason is None:
            return check_device(device, [*CASES, *REAL_CASES])
    except RuntimeError as error:  # as when another program has filled it
        reason = str(error).partition("\n")[0]
    print(f"{device!s:<8}NOT CHECKED: {reason}", flush=True)
    return False


def check() -> bool:
    """A GPU that is visible and cannot be checked is a failure."""
    passed = check_device(torch.device("cpu"), CASES)
    for index in range(torch.cuda.device_count()):
        passed &= _check_gpu(index)
    print("passed" if passed else "FAILED")
    return passed
