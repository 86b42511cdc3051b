"""A private torch name that goes missing costs a shortcut or one feature, and never a result."""

import json
import re
from pathlib import Path

import pytest

import dwconv3d
from tests.api.twins import run_python

pytestmark = pytest.mark.ci

PACKAGE = Path(dwconv3d.__file__).parent

BROKEN_DTENSOR = """
import sys, torch, dwconv3d

class Renamer:
    def find_spec(self, name, path=None, target=None):
        if name == "dwconv3d._integrations.dtensor":
            del sys.modules["torch.distributed.tensor._ops.utils"].expand_to_full_mesh_op_strategy

sys.meta_path.insert(0, Renamer())
layer = dwconv3d.DepthwiseConv3d(2, 2, 1)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
import torch.distributed.tensor
layer(torch.ones(1, 2, 1, 1, 1)).sum().backward()
optimizer.step()
print(*dwconv3d._operators.backends.broken_subclasses.values())
"""


def test_private_names_are_looked_up_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_[A-Za-z]")
    used = {
        (path.name, found[0])
        for path in PACKAGE.rglob("*.py")
        for found in private.finditer(re.sub(r'"torch[^"]*"', "", path.read_text()))
    }
    # That one changes as the program runs, so it is read afresh once it is known to exist.
    assert used == {("internals.py", "torch.autograd.forward_ad._c")}


def test_each_name_can_go_missing():
    done = run_python(str(Path(__file__).with_name("without_a_name.py")))
    assert done.returncode == 0, done.stderr
    refused = json.loads(done.stdout)
    assert [text for text in refused.values() if isinstance(text, str)] == []
    assert refused.pop("none") == []
    source = (PACKAGE / "_operators/internals.py").read_text()
    assert len(refused) == len(re.findall(r'"torch[\w.]*:', source))
    assert not any("training" in features for features in refused.values())
    assert refused["torch._C:_will_engine_execute_node"] == []
    assert refused["torch._C:_select_conv_backend"] == ["routing", "explaining"]
    assert refused["torch.distributed.tensor._op_schema:OpStrategy"] == ["sharding"]


def test_a_change_in_dtensor_breaks_no_other_import():
    done = run_python("-c", BROKEN_DTENSOR)
    assert done.returncode == 0, done.stderr
    assert "expand_to_full_mesh_op_strategy" in done.stdout
