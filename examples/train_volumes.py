"""Trains one small segmentation model twice, plain and converted, on generated volumes.

    python examples/train_volumes.py [--steps 40] [--size 32]

Prints both loss curves, which should agree, and both step times.
"""

import argparse
import copy
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dwconv3d

WIDTH = 16


def make_model() -> nn.Module:
    def block(depthwise: nn.Module) -> nn.Module:
        return nn.Sequential(
            depthwise, nn.GroupNorm(4, WIDTH), nn.Conv3d(WIDTH, WIDTH, 1), nn.ReLU()
        )

    return nn.Sequential(
        nn.Conv3d(1, WIDTH, 1),
        block(nn.Conv3d(WIDTH, WIDTH, 5, padding=2, groups=WIDTH)),
        block(nn.Conv3d(WIDTH, WIDTH, 3, stride=2, padding=1, groups=WIDTH)),
        block(nn.Conv3d(WIDTH, WIDTH, 5, padding=2, groups=WIDTH)),
        block(nn.ConvTranspose3d(WIDTH, WIDTH, 3, 2, padding=1, output_padding=1, groups=WIDTH)),
        nn.Conv3d(WIDTH, 1, 1),
    )


def make_batch(size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Two noisy volumes that each hold a ball, and the balls' masks."""
    generator = torch.Generator().manual_seed(seed)
    grid = torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, size)] * 3, indexing="ij"))
    centres = torch.rand(2, 3, 1, 1, 1, generator=generator) - 0.5
    masks = ((grid - centres).norm(dim=1, keepdim=True) < 0.6).float()
    return masks + torch.randn(masks.shape, generator=generator), masks


def train(model: nn.Module, steps: int, size: int) -> tuple[list[float], float]:
    """Each step's loss, and the median seconds a step."""
    device = next(model.parameters()).device
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses, seconds = [], []
    for step in range(steps):
        volumes, masks = (tensor.to(device) for tensor in make_batch(size, seed=step))
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(volumes), masks)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # On a GPU this also waits for the step to end.
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a plain and a converted model.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--size", type=int, default=32, help="a volume's edge; even")
    options = parser.parse_args()
    if options.steps < 1 or options.size < 2 or options.size % 2:
        parser.error("--steps must be positive, and --size positive and even")

    torch.manual_seed(0)
    pytorch = make_model().to("cuda" if torch.cuda.is_available() else "cpu")
    converted = dwconv3d.convert(copy.deepcopy(pytorch))  # the one line

    pytorch_losses, pytorch_seconds = train(pytorch, options.steps, options.size)
    our_losses, our_seconds = train(converted, options.steps, options.size)

    print(f"{'step':>4}{'PyTorch':>10}{'dwconv3d':>10}")
    for step in range(0, options.steps, max(options.steps // 10, 1)):
        bar = "#" * round(40 * our_losses[step] / max(our_losses))
        print(f"{step:>4}{pytorch_losses[step]:>10.4f}{our_losses[step]:>10.4f}  {bar}")
    gain = f"a step, {pytorch_seconds / our_seconds:.1f}x as fast"
    print(f"{'ms':>4}{pytorch_seconds * 1e3:>10.1f}{our_seconds * 1e3:>10.1f}  {gain}")


if __name__ == "__main__":
    main()
