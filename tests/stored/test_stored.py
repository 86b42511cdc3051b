"""Models that an earlier release stored still load, and train on our kernels."""

import re
import zipfile
from pathlib import Path

import pytest
import torch

from tests.api.twins import operator_names, step
from tests.stored.write import example, original

HERE = Path(__file__).parent
LOADERS = {
    "pickled.pt": lambda path: torch.load(path, weights_only=False),
    "fx.pt": lambda path: torch.load(path, weights_only=False),
    "scripted.pt": torch.jit.load,
    "traced.pt": torch.jit.load,
    "exported.pt2": lambda path: torch.export.load(path).module(),
}


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch does not read a later one's files")
@pytest.mark.parametrize("name", LOADERS)
def test_it_loads_and_trains(name):
    model, stock = LOADERS[name](HERE / name), original()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, stock)]
    with operator_names() as names:
        for each, optimizer in zip((model, stock), optimizers, strict=True):
            each(example()).square().mean().backward()
            optimizer.step()
    assert (
        sum(name in ("dwconv3d::conv_backward", "dwconv3d::padded_conv_backward") for name in names)
        >= 3
    )
    torch.testing.assert_close(step(model, example()), step(stock, example()))
    torch.testing.assert_close(dict(model.state_dict()), dict(stock.state_dict()))


@pytest.mark.parametrize("name", LOADERS)
def test_it_holds_no_path(name):
    with zipfile.ZipFile(HERE / name) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert re.findall(rb"[\w/.-]*/[\w.-]+\.py\b", content) == []
