"""ONNX export gives standard nodes, which onnxruntime runs."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from dwconv3d import DepthwiseConv3d, DepthwiseConvTranspose3d, depthwise_conv3d
from tests.api.twins import model_twins, volume

pytestmark = pytest.mark.ci

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

X = volume(dtype=torch.float32)


def mixed_model():
    return nn.Sequential(
        *model_twins(torch.float32)[0],
        DepthwiseConv3d(8, 8, 3, 2, "same"),
        DepthwiseConvTranspose3d(8, 8, (1, 3, 4), 2, "same"),
    ).eval()


def assert_standard_and_right(path, model, x):
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert [node.op_type for node in nodes if "Conv" in node.op_type] == [
        "Conv",
        "ConvTranspose",
    ] * 2
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), model(x))


def test_a_model_with_dynamic_sizes(tmp_path):
    model, path = mixed_model(), str(tmp_path / "model.onnx")
    sizes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC}
    torch.onnx.export(model, (X,), path, dynamic_shapes=(sizes,), verbose=False)
    assert_standard_and_right(path, model, volume(3, 4, 6, 6, 5, dtype=torch.float32))


def test_a_program_that_was_exported_earlier(tmp_path):
    model, path = mixed_model(), str(tmp_path / "model.onnx")
    torch.onnx.export(torch.export.export(model, (X,)), (), path, verbose=False)
    assert_standard_and_right(path, model, X)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_torchscript_exporter(tmp_path):
    model, path = mixed_model(), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (X,), path, dynamo=False)
    assert_standard_and_right(path, model, X)


class Sized(nn.Module):
    """Its geometry follows the size of its input."""

    def __init__(self):
        super().__init__()
        self.down = DepthwiseConv3d(4, 4, 3, 2, "same")
        self.up = DepthwiseConvTranspose3d(4, 4, 3, 2, 1)

    def forward(self, x):
        y = self.up(self.down(x), output_size=x.shape[2:])
        return depthwise_conv3d(y, self.down.weight, padding=(1, x.shape[3] % 2, 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_traces_are_right_at_other_sizes(tmp_path):
    model, path = Sized(), str(tmp_path / "model.onnx")
    axes = {"x": {2: "d", 3: "h", 4: "w"}}
    torch.onnx.export(model, (X,), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    torch.jit.trace(model, X).save(tmp_path / "traced.pt")
    traced = torch.jit.load(tmp_path / "traced.pt")
    for size in ((3, 6, 5), (4, 5, 6), (8, 9, 7)):
        x = volume(2, 4, *size, dtype=torch.float32)
        assert_close(traced(x), model(x))
        assert_close(torch.from_numpy(runtime.run(None, {"x": x.numpy()})[0]), model(x))
