"""Runs every legal plan of a call, on the emulator or on a GPU."""

import contextlib
import dataclasses

import torch

from dwconv3d._operators import backends
from tests.support.calls import ALL, backward, forward
from tests.support.operands import draw, place_all
from tests.support.oracle import Results, assert_results, oracle
from tools.emulator import library
from tools.emulator.backend import emulated


def emulated_plans(gpu, kernels=None, family=None, finite=True):
    """Only those with `family`, if it is given. Adds the kernels' symbols to `kernels`."""

    def each(layer, dtype, channels_last, mask, alignment):
        fields = library.call_fields(layer, dtype, channels_last, mask)
        for index, plan in enumerate(library.plans(fields, gpu, alignment)):
            if family is not None and family not in plan.families:
                continue
            for launch in plan.launches:  # Any more might not find their registers.
                assert launch.figures["threads"] <= (512 if launch.family == "resident" else 256)
            with emulated(dataclasses.replace(gpu, plan=index, finite=finite)) as ran:
                yield plan
            if kernels is not None:
                kernels.update(ran)

    return each


def real_plans(layer, dtype, channels_last, mask, alignment):
    assert alignment == 16
    device = torch.device("cuda", torch.cuda.current_device())
    call = (layer.shape, layer.weight_shape, layer.geometry(channels_last), mask)
    try:
        for index, plan in enumerate(backends.plans(device, dtype, *call, True, layer.has_state)):
            backends.cuda.force_plan(index)
            yield plan
    finally:
        backends.cuda.force_plan(-1)


def check_every_plan(each_plan, device, layer, dtype, channels_last, masks=(None, ALL), offset=0):
    """With integers, so that each result is exact. `offset` elements misalign every input."""
    operands = draw(layer, dtype)
    expected = oracle(layer, operands)
    placement = f"offset-{offset}" if offset else "dense"
    placed = place_all(operands, device, channels_last, (placement,) * 4)
    alignment = min(offset * dtype.itemsize or 16, 16)
    for mask in masks:
        with contextlib.closing(each_plan(layer, dtype, channels_last, mask, alignment)) as plans:
            for plan in plans:
                if mask is None:
                    results = Results(forward(layer, placed, channels_last), None, None, None)
                else:
                    results = Results(None, *backward(layer, placed, channels_last, mask))
                try:
                    assert_results(results, expected)
                except AssertionError as error:
                    raise AssertionError(f"{layer}, {dtype}, plan '{plan}': {error}") from None
