"""What a user does after installing: swap the layer in, train, and get stock's gradients."""

import copy
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import dwconv3d

package = Path(dwconv3d.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
assert (package / "py.typed").exists()
assert not torch.cuda.is_initialized()

torch.manual_seed(0)
stock = nn.Conv3d(8, 8, 3, padding=1, groups=8, dtype=torch.float64)
ours = dwconv3d.convert(nn.Sequential(copy.deepcopy(stock).float()))[0]
assert type(ours) is dwconv3d.DepthwiseConv3d
x = torch.randn(2, 8, 6, 12, 12)
for layer in (ours, stock):
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    for _ in range(3):
        optimizer.zero_grad()
        layer(x.to(layer.weight.dtype)).square().mean().backward()
        optimizer.step()
for actual, expected in zip(ours.parameters(), stock.parameters(), strict=True):
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(actual.grad, expected.grad.float())

asks = "import sys, torch; sys.exit(not sys.modules['dwconv3d'].is_enabled())"
subprocess.run(
    [sys.executable, "-I", "-W", "ignore", "-c", asks], env={"DWCONV3D_ENABLE": "1"}, check=True
)
