"""What importing the package does, and what it leaves undone."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import dwconv3d
from dwconv3d._integrations.import_hooks import when_imported
from dwconv3d._operators import backends
from tests.api.twins import run_python

pytestmark = pytest.mark.ci

PACKAGE = Path(dwconv3d.__file__).parent

LIGHT_IMPORT = """
import sys, warnings, torch
warnings.simplefilter("error")
before = set(sys.modules)
import dwconv3d
layer = dwconv3d.convert(torch.nn.Conv3d(2, 2, 1, groups=2))
layer(torch.ones(1, 2, 1, 1, 1)).sum().backward()
assert not torch.cuda.is_initialized()
new = set(sys.modules) - before
foreign = {name for name in new if name.split(".")[0] not in {"dwconv3d", *sys.stdlib_module_names}}
assert not foreign, foreign
warnings.simplefilter("ignore")
"""

REGISTERED = """
import torch.distributed.tensor, torch.utils.flop_counter
import dwconv3d
propagator = torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator
assert torch.ops.dwconv3d.conv.default in propagator.op_strategy_funcs
assert torch.ops.dwconv3d.conv in torch.utils.flop_counter.flop_registry
"""


@pytest.mark.parametrize("first", [LIGHT_IMPORT, ""], ids=["dwconv3d-first", "dwconv3d-last"])
def test_the_import_is_light_and_its_order_does_not_matter(first):
    result = run_python("-c", first + REGISTERED)
    assert result.returncode == 0, result.stderr


def test_an_unbuilt_clone_uses_the_kernels_of_its_own_sources_or_says_what_to_do(tmp_path):
    shutil.copytree(PACKAGE.parent / "csrc", tmp_path / "csrc")
    shutil.copytree(PACKAGE, tmp_path / "dwconv3d", ignore=shutil.ignore_patterns("*.so"))
    program = f"""
import sys
sys.path[:] = [{str(tmp_path)!r}, *(p for p in sys.path if p not in ("", {str(PACKAGE.parent)!r}))]
import torch
try:
    import dwconv3d
except ImportError as error:
    print(error)
"""
    assert "Run `pip install .`" in run_python("-c", program).stdout
    installed = f"sys.path.append({str(PACKAGE.parent)!r}); import torch"
    program = program.replace("import torch", installed) + "print(dwconv3d.__file__)"
    assert run_python("-c", program).stdout == f"{tmp_path}/dwconv3d/__init__.py\n"
    with open(tmp_path / "csrc/core/pass.h", "a") as source:
        source.write("// changed")
    assert "was built from other sources" in run_python("-c", program).stdout


def test_a_watched_module_loads_as_usual_and_calls_back_once(tmp_path, monkeypatch):
    (tmp_path / "watched_module.py").write_text("VALUE = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    when_imported("watched_module", lambda: seen.append(sys.modules["watched_module"].VALUE))
    assert importlib.util.find_spec("watched_module") is not None
    assert seen == []
    module = importlib.import_module("watched_module")
    assert isinstance(module.__loader__, importlib.machinery.SourceFileLoader)
    assert inspect.getsource(importlib.reload(module)) == "VALUE = 7\n"
    assert seen == [7]
    del sys.modules["watched_module"]


def test_the_public_names():
    assert sorted(name for name in vars(dwconv3d) if not name.startswith("_")) == dwconv3d.__all__
    assert all(getattr(dwconv3d, name).__doc__ for name in dwconv3d.__all__)
    assert (PACKAGE / "py.typed").exists()


def test_the_version_is_the_distributions():
    assert importlib.metadata.version("dwconv3d") == dwconv3d.__version__


def test_compilers_are_told_to_keep_the_operators_strides():
    for name in ("conv", "conv_backward", "padded_conv", "padded_conv_backward"):
        tags = getattr(torch.ops.dwconv3d, name).default.tags
        assert {torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides} <= set(tags)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_stub_lists_what_its_module_has(name):
    if (module := getattr(backends, name)) is None:
        pytest.skip(backends.cuda_absence)
    declared = re.findall(r"^(?:def|class) (\w+)", (PACKAGE / f"_{name}.pyi").read_text(), re.M)
    assert sorted(declared) == [entry for entry in dir(module) if not entry.startswith("_")]


def test_the_schemas_stay_for_good():
    geometry = "int[] stride, SymInt[] padding, int[] dilation, bool transposed, bool channels_last"
    operators = torch.ops.dwconv3d.conv, torch.ops.dwconv3d.conv_backward, torch.ops.dwconv3d.layer
    assert [str(operator.default._schema) for operator in operators] == [
        f"dwconv3d::conv(Tensor input, Tensor weight, Tensor? bias, {geometry}) -> Tensor",
        "dwconv3d::conv_backward(Tensor grad_output, Tensor? input, Tensor weight, "
        f"SymInt multiplier, SymInt[] input_size, {geometry}, bool need_input, bool need_weight, "
        "bool need_bias) -> (Tensor, Tensor, Tensor)",
        "dwconv3d::layer(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[]? padding, "
        "int[] output_padding, int? groups, int[] dilation, bool transposed, str data_format, "
        "str padding_mode, int[]? output_size) -> Tensor",
    ]
    padded = torch.ops.dwconv3d.padded_conv, torch.ops.dwconv3d.padded_conv_backward
    assert [str(operator.default._schema) for operator in padded] == [
        f"dwconv3d::padded_conv(Tensor input, Tensor weight, Tensor? bias, {geometry}, "
        "int[] padding_mode, Tensor? state) -> Tensor",
        "dwconv3d::padded_conv_backward(Tensor grad_output, Tensor? input, Tensor weight, "
        f"SymInt multiplier, SymInt[] input_size, {geometry}, int[] padding_mode, bool need_input, "
        "bool need_weight, bool need_bias) -> (Tensor, Tensor, Tensor)",
    ]
