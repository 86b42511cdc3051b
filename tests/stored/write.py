"""Wrote this folder's models, with the package at commit 3cf9f38 and torch 2.14.1."""

import io
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn

import dwconv3d


def original():
    """Weights are a fixed pattern, so that no generator has a say."""
    model = nn.Sequential(
        nn.Conv3d(4, 8, 3, (1, 2, 2), 1, groups=4),
        nn.Tanh(),
        nn.Conv3d(8, 8, (1, 3, 3), padding="same", groups=8, padding_mode="replicate"),
        nn.ConvTranspose3d(8, 8, 3, (1, 2, 2), 1, (0, 1, 1), groups=8, bias=False),
    ).double()
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).double().sin().view_as(parameter) / 4
    return model


def example():
    return torch.arange(2 * 4 * 3 * 6 * 6).double().cos().view(2, 4, 3, 6, 6)


def without_debug_files(data, path):
    """They hold the paths of source files."""
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


def write(folder):
    model = dwconv3d.convert(original())
    torch.save(model, folder / "pickled.pt")

    graph = torch.fx.symbolic_trace(model)
    torch.save(graph, folder / "fx.pt")

    for name, module in (
        ("scripted", torch.jit.script(model)),
        ("traced", torch.jit.trace(model, example())),
    ):
        without_debug_files(module.save_to_buffer(), folder / f"{name}.pt")

    program = torch.export.export(model, (example(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "exported.pt2")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
