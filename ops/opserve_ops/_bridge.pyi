"""The types of the compiled module in ops/bridge, which joins Python code to the runtime in a worker."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

class Outputs:
    def count(self) -> int: ...
    def allocate(self, index: int, shape: Sequence[int], /) -> NDArray[Any]: ...
    def write_strings(self, index: int, shape: Sequence[int], items: Sequence[str], /) -> None: ...

class Domain:
    def __init__(self, session_options: Any, name: str, /) -> None: ...
    def add_library(self, add_ops_address: int, /) -> None: ...
    def add_op(
        self,
        name: str,
        inputs: Sequence[tuple[list[int], int | None, bool]],
        outputs: Sequence[tuple[list[int], int | None, bool]],
        attributes: Sequence[tuple[str, str, Any]],
        create: Callable[[dict[str, Any], list[int]], Callable[..., None]],
        /,
    ) -> None: ...

def enable_profiling(run_options: Any, prefix: str, /) -> None: ...
def address(array: NDArray[Any], /) -> int: ...
