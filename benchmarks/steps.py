"""Times whole training steps of real models on our kernels and on PyTorch's, with peak memory."""

import contextlib
import copy
import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import dwconv3d
from benchmarks import machine, report, timing
from benchmarks.operands import DTYPES, LAYOUTS
from dwconv3d._diagnostics.timing import seconds_each

Shape = tuple[int, ...]

# Both sides round differently, and deep networks amplify that; a wrong kernel is far beyond it.
AGREEMENT = {"float32": 0.05, "float16": 0.1, "bfloat16": 0.2}
LOSS_SCALE = 128.0  # Keeps float16 gradients above underflow.


def x3d_m() -> nn.Module:
    from pytorchvideo.models.hub import x3d_m

    return x3d_m(head_activation=None)


def mednext_s(kernel: int) -> nn.Module:
    from monai.networks.nets.mednext import create_mednext

    return create_mednext("S", in_channels=1, out_channels=4, kernel_size=kernel)


def mvit_v2_s() -> nn.Module:
    from torchvision.models.video import mvit_v2_s

    return mvit_v2_s()


def x3d_m_of_mmcv_layers() -> nn.Module:
    """With each depthwise layer in mmcv's `ConvModule`, as mmaction2 builds it."""
    from mmcv.cnn import ConvModule

    model = x3d_m()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv3d) and layer.groups > 1:
            sizes = layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride
            options = {"groups": layer.groups, "bias": False, "conv_cfg": {"type": "Conv3d"}}
            model.set_submodule(name, ConvModule(*sizes, layer.padding, act_cfg=None, **options))
    return model


class Ssim(nn.Module):
    """MONAI's loss, on a prediction that costs next to nothing."""

    def __init__(self) -> None:
        from monai.losses import SSIMLoss

        super().__init__()
        self.gain, self.loss = nn.Parameter(torch.tensor(0.5)), SSIMLoss(spatial_dims=3)

    def forward(self, x: Tensor) -> Tensor:
        return self.loss(torch.sigmoid(self.gain * x), torch.sigmoid(x))


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    cpu_input: Shape
    cuda_input: Shape
    routed: bool = False  # by `enable`; else converted


MODELS = {
    "X3D-M": Model(x3d_m, (2, 3, 16, 224, 224), (16, 3, 16, 224, 224)),
    "MedNeXt-S-k3": Model(lambda: mednext_s(3), (1, 1, 64, 64, 64), (2, 1, 128, 128, 128)),
    "MedNeXt-S-k5": Model(lambda: mednext_s(5), (1, 1, 64, 64, 64), (2, 1, 128, 128, 128)),
    "MViTv2-S": Model(mvit_v2_s, (1, 3, 16, 224, 224), (4, 3, 16, 224, 224)),
    "X3D-M-mmcv": Model(x3d_m_of_mmcv_layers, (2, 3, 16, 224, 224), (16, 3, 16, 224, 224), True),
    "SSIM": Model(Ssim, (2, 1, 64, 64, 64), (2, 1, 128, 128, 128), True),
}


def wake(model: nn.Module) -> nn.Module:
    """X3D's residual branches start scaled by zero, which would hide a wrong convolution."""
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.1)
    return model


class Trainer:
    def __init__(self, model: nn.Module, x: Tensor, dtype: str, routed: bool = False) -> None:
        self.routed = routed
        self.model, self.x, self.dtype = model, x, DTYPES[dtype]
        # At a rate of 0 the update does all its work, and both sides keep the same weights.
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

    def forward_and_backward(self) -> Tensor:
        with dwconv3d.enable() if self.routed else contextlib.nullcontext():
            with torch.autocast(self.x.device.type, self.dtype, self.dtype != torch.float32):
                output = self.model(self.x)
            ((output.float() - 1).square().mean() * LOSS_SCALE).backward()
        return output.detach()

    def step(self) -> None:
        self.forward_and_backward()
        self.update()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def first_step(self) -> dict[str, Tensor]:
        torch.manual_seed(0)  # The same dropout on both sides.
        output = self.forward_and_backward().float()
        gradients = torch.cat(
            [p.grad.flatten() for p in self.model.parameters() if p.grad is not None]
        )
        self.update()
        return {"output": output, "gradient": gradients}

    def seconds(self) -> float:
        return seconds_each(self.step, self.x.device)

    def peak_bytes(self) -> int | None:
        """What a step adds at its peak; on a CPU, to the process's resident memory."""
        if self.x.is_cuda:
            return timing.cuda_peak_bytes(self.step)
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            before = resident_high_water()
        except OSError:
            return None
        self.step()
        return resident_high_water() - before


def resident_high_water() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class Trial:
    """One model, on both sides. Making it checks that they agree, and measures memory."""

    def __init__(self, name: str, shape: Shape, device: torch.device, dtype: str, layout: str):
        torch.manual_seed(0)
        model = wake(MODELS[name].build()).to(device)
        model.to(memory_format=LAYOUTS[layout])
        x = torch.randn(shape, device=device).contiguous(memory_format=LAYOUTS[layout])
        self.key = f"{name:<14}{'x'.join(map(str, shape)):<18}{dtype:<10}{layout:<6}"
        twin, routed = copy.deepcopy(model), MODELS[name].routed
        self.ours = Trainer(twin if routed else dwconv3d.convert(twin), x, dtype, routed)
        self.pytorch = Trainer(model, x, dtype)
        actual, expected = self.ours.first_step(), self.pytorch.first_step()
        self.errors = {k: float((actual[k] - e).norm() / e.norm()) for k, e in expected.items()}
        # In 16 bits, a freshly initialised network's gradients are mostly amplified rounding.
        judged = self.errors.values() if dtype == "float32" else [self.errors["output"]]
        self.agrees = all(error <= AGREEMENT[dtype] for error in judged)
        self.peaks = (self.ours.peak_bytes(), self.pytorch.peak_bytes())
        self.record: dict[str, object] = {"model": name, "input": shape, "dtype": dtype}
        self.record |= {"layout": layout, "errors": self.errors}

    def timed_row(self, repeats: int) -> str:
        if not self.agrees:
            return f"{self.key}  FAILED: relative differences from PyTorch {self.errors}"
        rounds = [(self.ours.seconds(), self.pytorch.seconds()) for _ in range(repeats)]
        medians = [statistics.median_low(side) for side in zip(*rounds, strict=True)]
        for side, seconds, peak in zip(("ours", "PyTorch"), medians, self.peaks, strict=True):
            self.record[side] = {"seconds": seconds, "peak_bytes": peak}
        cells = [f"{seconds * 1e3:,.1f}" for seconds in medians]
        cells.append(report.times(medians[1] / medians[0]))
        cells += ["-" if peak is None else f"{peak / 1e6:,.0f}" for peak in self.peaks]
        return self.key + "".join(f"{cell:>12}" for cell in cells)


def run(
    names: Sequence[str],
    device: torch.device,
    dtypes: Sequence[str],
    layouts: Sequence[str],
    *,
    batch: int | None = None,
    repeats: int = 3,
    json_path: Path | None = None,
) -> bool:
    title = machine.describe(device)
    print(f"{title}\nForward, backward and an SGD update; 16-bit dtypes are autocast.\n")

    # Memory comes first, with every tensor going straight back to the system. Once the heap holds
    # freed tensors, resident memory no longer shows what is in use.
    machine.set_allocator({machine.M_MMAP_THRESHOLD: 1 << 16, machine.M_TRIM_THRESHOLD: 1 << 17})
    trials = []
    for name, dtype, layout in itertools.product(names, dtypes, layouts):
        print(f"Checking {name}, {dtype} {layout}", flush=True)
        shape = MODELS[name].cuda_input if device.type == "cuda" else MODELS[name].cpu_input
        try:
            trials.append(Trial(name, (batch or shape[0], *shape[1:]), device, dtype, layout))
        except ImportError as error:
            print(f"  skipped: {error}")

    # The values at which glibc's own thresholds settle in a training loop.
    machine.set_allocator({machine.M_MMAP_THRESHOLD: 1 << 25, machine.M_TRIM_THRESHOLD: 1 << 26})
    heads = "".join(
        f"{h:>12}" for h in ("ours ms", "PyTorch ms", "speed-up", "ours MB", "PyTorch MB")
    )
    print(f"\n{'model':<14}{'input':<18}{'dtype':<10}{'layout':<6}{heads}")
    for trial in trials:
        print(trial.timed_row(repeats), flush=True)
    report.write_json(json_path, {"machine": title, "rows": [trial.record for trial in trials]})
    return bool(trials) and all(trial.agrees for trial in trials)
