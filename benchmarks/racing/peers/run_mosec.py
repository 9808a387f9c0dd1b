"""mosec has no tensor protocol, so this worker reads and writes one with orjson. It checks nothing.

Every worker holds all the models, and the body names one: a process for each model could not batch as well.
"""

import sys
from collections import defaultdict
from typing import Any

import mosec
import numpy as np
import orjson
from job import BATCH_WINDOW_MS, JOB, Model, Tensors

DTYPES = {"FP32": np.float32, "INT64": np.int64}
DATATYPES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}

Message = tuple[str, str, Tensors]  # the model's name, the request's id, and inputs or outputs


class Worker(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.models = {name: Model(name) for name in JOB.files}

    def deserialize(self, data: bytes) -> Message:
        request = orjson.loads(data)
        feed = {
            tensor["name"]: np.array(tensor["data"], DTYPES[tensor["datatype"]]).reshape(tensor["shape"])
            for tensor in request["inputs"]
        }
        return request["model_name"], request["id"], feed

    def forward(self, data: Any) -> Any:
        if JOB.batch == 1:
            name, request_id, feed = data
            return name, request_id, self.models[name].run(feed)
        places = defaultdict(list)
        for place, message in enumerate(data):
            places[message[0]].append(place)
        replies = list(data)
        for name, own in places.items():
            results = self.models[name].run_together([data[place][2] for place in own])
            for place, result in zip(own, results, strict=True):
                replies[place] = name, data[place][1], result
        return replies

    def serialize(self, data: Message) -> bytes:
        model, request_id, result = data
        outputs = [
            {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape, "data": array.ravel()}
            for name, array in result.items()
        ]
        reply = {"model_name": model, "id": request_id, "outputs": outputs}
        return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)


if __name__ == "__main__":
    sys.argv += [f"--address={JOB.host}", f"--port={JOB.port}", "--log-level=error", "--timeout=60000"]
    server = mosec.Server()
    server.append_worker(Worker, num=JOB.workers, max_batch_size=JOB.batch, max_wait_time=BATCH_WINDOW_MS)
    server.run()
