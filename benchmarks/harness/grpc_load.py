"""Closed-loop load over gRPC from h2load, which costs the two cores far less than a client in Python."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2

from harness.models import Feed
from harness.requests import DATATYPES
from harness.samples import Sample
from support.over_grpc import grpc_inputs, grpc_outputs

_PREFIX_BYTES = 5  # before each message: a flag for compression, and its length
_WARM_UP = "500ms"


def answer(address: str, model: str, feed: Feed) -> tuple[Feed, int]:
    """The outputs, and the size of the reply on the wire."""
    with triton.InferenceServerClient(address) as client:
        result = client.infer(model, grpc_inputs(feed), request_id="1")
    return grpc_outputs(result), _PREFIX_BYTES + result.get_response().ByteSize()


def h2load(address: str, model: str, feed: Feed, connections: int, seconds: int) -> Sample:
    """It sends one message again and again, and reads no status. An error shows as a reply without bytes."""
    if not shutil.which("h2load"):
        sys.exit("h2load is not installed. On Debian or Ubuntu: apt-get install nghttp2-client")
    inputs = [
        {"name": name, "datatype": DATATYPES[each.dtype.name], "shape": each.shape}
        for name, each in feed.items()
    ]
    contents = [each.tobytes() for each in feed.values()]
    message = service_pb2.ModelInferRequest(
        model_name=model, id="1", inputs=inputs, raw_input_contents=contents
    )
    reply_size = answer(address, model, feed)[1]
    with tempfile.TemporaryDirectory() as folder:
        body, log = Path(folder, "body"), Path(folder, "log")
        body.write_bytes(message.ByteSize().to_bytes(_PREFIX_BYTES) + message.SerializeToString())
        load = [
            f"-c{connections}",
            f"-D{seconds}",
            f"--warm-up-time={_WARM_UP}",
            f"-d{body}",
            f"--log-file={log}",
        ]
        headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        url = f"http://{address}/inference.GRPCInferenceService/ModelInfer"
        report = subprocess.run(
            ["h2load", *load, *headers, url], capture_output=True, text=True, check=True
        ).stdout
        milliseconds = np.loadtxt(log, usecols=2, ndmin=1) / 1000
    answered = round(int(re.search(r"\((\d+)\) data", report)[1]) / reply_size)
    p50, p99 = np.percentile(milliseconds, (50, 99))
    # Replies that were under way at either end count in only one of the two figures.
    return Sample(len(milliseconds) / seconds, max(0, len(milliseconds) - answered - connections), p50, p99)
