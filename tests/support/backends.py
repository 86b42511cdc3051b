"""The three places where the operators run."""

import contextlib

import pytest
import torch

CPU = "cpu"
EMULATOR = "emulator"
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)

# So few that small tensors get the kernels and the blocks of real layers.
EMULATED_SMS = 2

BACKENDS = [CPU, EMULATOR, CUDA]
DEVICES = [CPU, CUDA]
CUDA_BACKENDS = [EMULATOR, CUDA]


def on(backends):
    """Narrows the `backend` fixture of a test."""
    return pytest.mark.parametrize("backend", backends, indirect=True)


@contextlib.contextmanager
def activated(name):
    if name == EMULATOR:
        from tools.emulator.backend import emulated  # Builds the emulator on first use.
        from tools.emulator.library import Gpu

        with emulated(Gpu(sms=EMULATED_SMS)):
            yield torch.device("cpu")
    else:
        yield torch.device(name)
