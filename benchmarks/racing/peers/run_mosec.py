"""mosec has no tensor protocol, so this worker reads and writes one with orjson. It checks nothing."""

import sys
from typing import Any

import mosec
import numpy as np
import orjson
from job import BATCH_WINDOW_MS, JOB, Model

DTYPES = {"FP32": np.float32, "INT64": np.int64}


class Worker(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()

    def deserialize(self, data: bytes) -> dict[str, np.ndarray]:
        return {
            tensor["name"]: np.array(tensor["data"], DTYPES[tensor["datatype"]]).reshape(tensor["shape"])
            for tensor in orjson.loads(data)["inputs"]
        }

    def forward(self, data: Any) -> Any:
        return self.model.run_together(data) if JOB.batch > 1 else self.model.run(data)

    def serialize(self, data: np.ndarray) -> bytes:
        output = {"name": self.model.output, "datatype": "FP32", "shape": data.shape, "data": data.ravel()}
        return orjson.dumps({"model_name": JOB.name, "outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)


if __name__ == "__main__":
    sys.argv += [f"--address={JOB.host}", f"--port={JOB.port}", "--log-level=error", "--timeout=60000"]
    server = mosec.Server()
    server.append_worker(
        Worker,
        num=JOB.workers,
        max_batch_size=JOB.batch,
        max_wait_time=BATCH_WINDOW_MS,
        route=f"/v2/models/{JOB.name}/infer",
    )
    server.run()
