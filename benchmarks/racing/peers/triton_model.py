"""What Triton's Python back end loads."""

from typing import Any

import triton_python_backend_utils as triton
from job import Model


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self.model = Model()

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        results = self.model.run_together(feeds)
        return [triton.InferenceResponse([triton.Tensor(self.model.output, result)]) for result in results]
