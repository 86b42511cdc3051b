"""Fast depthwise 3D convolution for PyTorch."""

from ._autograd import DepthwiseConv3dFunction
from ._causal import CausalDepthwiseConv3d, causal_depthwise_conv3d
from ._convert import convert, revert
from ._diagnostics.compare import compare
from ._diagnostics.comparison import CallReport, Comparison
from ._diagnostics.explain import explain
from ._diagnostics.versions import VERSION as _VERSION
from ._flops import FlopCount, count_flops
from ._functional import depthwise_conv3d, depthwise_conv3d_backward, depthwise_conv_transpose3d
from ._integrations import register as _register  # noqa: F401
from ._modules import DepthwiseConv3d, DepthwiseConvTranspose3d
from ._routing import launcher as _launcher
from ._routing.switch import disable, enable, is_enabled

__version__ = _VERSION

__all__ = [
    "CallReport",
    "CausalDepthwiseConv3d",
    "Comparison",
    "DepthwiseConv3d",
    "DepthwiseConv3dFunction",
    "DepthwiseConvTranspose3d",
    "FlopCount",
    "causal_depthwise_conv3d",
    "compare",
    "convert",
    "count_flops",
    "depthwise_conv3d",
    "depthwise_conv3d_backward",
    "depthwise_conv_transpose3d",
    "disable",
    "enable",
    "explain",
    "is_enabled",
    "revert",
]

_launcher.obey_environment()
