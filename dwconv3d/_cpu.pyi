from collections.abc import Sequence

class Problem:
    def __init__(
        self,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        channels_last: bool,
        dtype: str,
    ) -> None: ...

def plan(problem: Problem, mask: Sequence[bool] | None = None) -> str: ...
def source_digest() -> str: ...
def isa() -> str: ...
def available_isas() -> list[str]: ...
