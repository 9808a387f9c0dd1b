"""Short ways to write specs in tests, and to build and run them without a server."""

import json

import pytest

from opserve.errors import InvalidModel
from opserve.graph.spec.convert import build_spec
from support.models import oracle


def port(name, datatype="FP32", shape=("N", 2), **more):
    return {"name": name, "datatype": datatype, "shape": shape, **more}


def node(op, inputs, outputs="y", **attributes):
    outputs = [outputs] if isinstance(outputs, str) else outputs
    return {"op": op, "inputs": inputs, "outputs": outputs, "attributes": attributes}


def spec(*nodes, **fields):
    """By default from x (FP32 [N, 2]) to y."""
    return {"inputs": [port("x")], "nodes": list(nodes), "outputs": ["y"], **fields}


def build(document, resolver=None, **options):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    return build_spec(text, resolver, **options)


def run(document, **feeds):
    return oracle(build(document), feeds)


def problems(document, resolver=None):
    with pytest.raises(InvalidModel) as raised:
        build(document, resolver)
    return raised.value.problems
