"""Fast depthwise 3D convolution for PyTorch."""

from . import _registrations  # noqa: F401
from ._autograd import DepthwiseConv3dFunction
from ._compare import compare
from ._comparison import Comparison
from ._convert import convert, revert
from ._explain import explain
from ._flops import FlopCount, count_flops
from ._functional import depthwise_conv3d, depthwise_conv3d_backward, depthwise_conv_transpose3d
from ._modules import DepthwiseConv3d, DepthwiseConvTranspose3d
from ._routing import disable, enable
from ._versions import VERSION

__version__ = VERSION

__all__ = [
    "Comparison",
    "DepthwiseConv3d",
    "DepthwiseConv3dFunction",
    "DepthwiseConvTranspose3d",
    "FlopCount",
    "compare",
    "convert",
    "count_flops",
    "depthwise_conv3d",
    "depthwise_conv3d_backward",
    "depthwise_conv_transpose3d",
    "disable",
    "enable",
    "explain",
    "revert",
]
