"""The list of operators comes from schemas, and each listed one can be named in a spec."""

import json

import pytest

from opserve.graph.catalogue import Catalogue, describe_ops
from opserve.graph.operators import canonical_domain


@pytest.fixture(scope="module")
def ops():
    return {(op["domain"], op["name"]): op for op in json.loads(json.dumps(describe_ops(), allow_nan=False))}


def test_it_lists_what_can_run_and_hides_internal_domains(ops):
    assert {domain for domain, _ in ops} >= {"ai.onnx", "ai.onnx.ml", "ai.opserve", "com.microsoft"}
    assert not any(domain.endswith(("nchwc", "nhwc")) for domain, _ in ops)
    assert {
        ("ai.onnx", "Constant"),
        ("ai.onnx", "HardSwish"),
        ("ai.onnx.ml", "TreeEnsembleClassifier"),
    } <= ops.keys()
    assert ("ai.onnx", "ImageDecoder") not in ops  # it has a schema but no kernel


def test_an_entry_has_the_schema(ops):
    clip, gemm = ops["ai.onnx", "Clip"], ops["com.microsoft", "FusedGemm"]
    assert [(p["name"], p["optional"]) for p in clip["inputs"]] == [
        ("input", False),
        ("min", True),
        ("max", True),
    ]
    assert "FP16" in clip["types"][clip["inputs"][0]["type"]]
    assert {"name": "alpha", "type": "float", "default": 1.0}.items() <= gemm["attributes"][-4].items()
    assert (clip["backends"], ops["ai.opserve", "AddVectors"]["backends"]) == (["onnxruntime"], ["cpp"])
    assert ops["ai.onnx", "Upsample"]["opsets"] == {"first": 1, "last": 9}


def test_every_entry_is_found_at_its_opset(ops):
    for (domain, name), op in ops.items():
        found = Catalogue({canonical_domain(domain): op["since"]}).find(name, domain)
        assert [parameter.name for parameter in found.inputs] == [p["name"] for p in op["inputs"]]
