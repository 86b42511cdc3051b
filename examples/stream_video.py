"""Decodes a latent clip a few frames at a time, and gets the frames that the whole clip gives."""

import argparse

import torch
from torch import Tensor, nn

import dwconv3d

States = list[Tensor | None]


class Decoder(nn.Module):
    """It holds no state, so one decoder can serve many streams."""

    def __init__(self, channels: int = 32, blocks: int = 3) -> None:
        super().__init__()
        self.causal = nn.ModuleList(
            dwconv3d.CausalDepthwiseConv3d(channels, channels, 3, padding=1, past="replicate")
            for _ in range(blocks)
        )
        self.mixing = nn.ModuleList(nn.Conv3d(channels, channels, 1) for _ in range(blocks))
        self.to_pixels = nn.Conv3d(channels, 3, 1)

    def forward(self, x: Tensor, states: States | None = None) -> tuple[Tensor, States]:
        following: States = []
        for index, (causal, mixing) in enumerate(zip(self.causal, self.mixing, strict=True)):
            y, state = causal(x, states[index] if states else None)
            x = x + mixing(nn.functional.silu(y))
            following.append(state)
        return self.to_pixels(x), following


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=9)
    parser.add_argument("--chunk", type=int, default=2, help="frames at a time")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    decoder = Decoder().to(device)
    clip = torch.randn(1, 32, options.frames, 30, 52, device=device)

    frames, states = [], None
    for chunk in clip.split(options.chunk, dim=2):
        pixels, states = decoder(chunk, states)
        frames.append(pixels)

    whole, _ = decoder(clip)
    difference = (torch.cat(frames, dim=2) - whole).abs().max()
    print(f"{len(frames)} chunks; the largest difference from the whole clip is {difference:.1e}")


if __name__ == "__main__":
    main()
