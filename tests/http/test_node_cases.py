"""ONNX's own test cases, through upload, HTTP and gRPC."""

import json

import numpy as np
import pytest

from support.node_cases import node_cases
from support.oip import triton_infer
from support.over_grpc import grpc_infer


def check(server, case):
    server.upload("case", case.model)
    try:
        case.check(triton_infer(server, "case", case.feeds))
        case.check(grpc_infer(server, "case", case.feeds))
        body = json.dumps({"inputs": {name: array.tolist() for name, array in case.feeds.items()}})
        reply = server.http.post("/models/case/infer", content=body)
        assert reply.status_code == 200, reply.text
        outputs = reply.json()["outputs"]
        case.check(
            {
                k: np.array(outputs[k], object).astype(v.dtype).reshape(v.shape)
                for k, v in case.expected.items()
            }
        )
    finally:
        server.http.delete("/models/case")


@pytest.mark.parametrize(
    "sample", [50, pytest.param(None, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_what_the_bare_runtime_passes_passes_here(start_server, sample):
    server, cases, failures = start_server("--grpc-port", 0), node_cases(sample), {}
    for case in cases:
        try:
            check(server, case)
        except Exception as error:
            failures[case.name] = str(error)[:300]
    print(f"{len(cases) - len(failures)} of {len(cases)} cases pass")
    assert cases
    assert failures == {}
