"""What Triton's Python back end loads."""

from typing import Any

import triton_python_backend_utils as triton
from job import Model


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.model = Model(arguments["model_name"])

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        return [
            triton.InferenceResponse([triton.Tensor(name, array) for name, array in result.items()])
            for result in self.model.run_together(feeds)
        ]
