"""OpenCL ops through the server, on PoCL."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opserve import Graph
from opserve_ops.declarations import OpError
from opserve_ops.kernels import METADATA_KEY, read_kernels
from opserve_ops.opencl import devices
from support.op_sessions import session_for
from support.op_specs import failure, one_node, refusal
from support.servers import ROOT, wait_for

pytestmark = pytest.mark.usefixtures("opencl_driver")

EXAMPLE = json.loads((ROOT / "models/pipelines/opencl_add.json").read_text())
MATRIX = {"x": ("FP32", ["N", "W"])}
IN_OUT = "__global const float* x, __global float* y"


def kernel_spec(
    body="y[i] = 2 * x[i];", parameters=IN_OUT, inputs=MATRIX, outputs=("y",), given=None, **fields
):
    kernel = {
        "source": f"__kernel void work({parameters}) {{\n size_t i = get_global_id(0);\n {body} }}",
        "args": [{"input": 0}, {"output": 0}],
        "outputs": fields.pop("layouts", [{"like": 0}]),
        **{name.removesuffix("_"): value for name, value in fields.items()},
    }
    return one_node("Work", inputs, outputs, {"Work": kernel}, **(given or {}))


def test_the_example_adds_and_travels_inside_the_model(ops_server):
    a, b = np.arange(18.0).reshape(2, 1, 1, 3, 3)
    ops_server.upload("sum", EXAMPLE)
    stored = ops_server.http.get("/models/sum/onnx").content
    ops_server.upload("sum_file", stored)
    ops_server.upload("sum_export", ops_server.http.get("/models/sum_file/spec").json())
    for name in ("sum", "sum_file", "sum_export"):
        reply = ops_server.post(name, {"a": a.tolist(), "b": b.tolist()}, timings="true").json()
        assert reply["outputs"] == {"c": (a + b).tolist()}
        assert [node["op"] for node in reply["timings"]["nodes"]] == ["Sum2"]
    assert read_kernels(onnx.load_from_string(stored)) == EXAMPLE["kernels"]


def test_bindings_of_every_kind_in_any_order(ops_server):
    spec = kernel_spec(
        """float sum = 0; for (int j = 0; j < width; ++j) sum += x[i * width + j];
           scratch[get_local_id(0)] = sum;
           sums[i] = scale * scratch[get_local_id(0)] + BIAS; sizes[i] = rows;""",
        "float scale, __global long* sizes, int width, __constant float* x, __local float* scratch, "
        "__global float* sums, ulong rows",
        outputs=["sums", "sizes"],
        given={"scale": 3},
        args=[
            {"attribute": "scale"},
            {"output": 1},
            {"dim": "W"},
            {"input": 0},
            {"local": 4},
            {"output": 0},
            {"dim": "N"},
        ],
        layouts=[{"datatype": "FP32", "shape": ["N"]}, {"datatype": "INT64", "shape": ["N", 1]}],
        attributes={"scale": 1.0},
        options="-DBIAS=0.5f -cl-mad-enable",
        local=[1],
    )
    ops_server.upload("sums", spec)
    assert ops_server.infer("sums", {"x": [[1, 2], [3, 4]]}) == {"sums": [9.5, 21.5], "sizes": [[2], [2]]}
    assert ops_server.infer("sums", {"x": [[1, 1, 1]]}) == {"sums": [9.5], "sizes": [[1]]}


@pytest.mark.parametrize(("names", "fields"), [("HK", {"inputs_": [{"shape": ["H", "K"]}]}), ("NW", {})])
def test_work_sizes_and_dimension_names_survive_inlining(ops_server, names, fields):
    height, width = names
    spec = kernel_spec(
        "size_t j = get_global_id(1); if (j < w) y[j * h + i] = x[i * w + j] + get_local_size(1);",
        f"{IN_OUT}, int h, int w",
        args=[{"input": 0}, {"output": 0}, {"dim": height}, {"dim": width}],
        layouts=[{"like": 0, "shape": [width, height]}],
        global_=[height, f"({width} + 7) // 8 * 8"],
        local=[1, 8],
        **fields,
    )
    ops_server.upload("transpose", spec)
    outer = {
        "inputs": [{"name": "a", "datatype": "FP32", "shape": ["P", "Q"]}],
        "nodes": [{"model": "transpose", "inputs": {"x": "a"}, "outputs": {"y": "b"}}],
        "outputs": ["b"],
    }
    ops_server.upload("outer", outer)
    a = np.arange(33.0).reshape(3, 11)
    assert_array_equal(ops_server.infer("outer", {"a": a.tolist()})["b"], a.T + 8)


def test_a_rowwise_kernel_is_batched_and_a_false_claim_is_caught(ops_server):
    ops_server.upload(
        "honest", kernel_spec(rowwise=True, layouts=[{"datatype": "FP32", "shape": ["N", "W"]}])
    )
    ops_server.upload("false", kernel_spec("y[i] = x[i] + x[0];", rowwise=True))
    ops_server.upload("silent", kernel_spec())
    verdicts = [ops_server.describe(name)["batching"]["enabled"] for name in ("honest", "false", "silent")]
    assert verdicts == [True, False, False]


def built(spec):
    return session_for(Graph.from_spec(spec).to_onnx())


def test_sizes_threads_and_unaligned_inputs():
    vectors = "__global const float8* x, __global float8* y"
    session = built(kernel_spec(parameters=vectors, global_=["N * W // 8"]))

    def check(rows):
        x = np.random.default_rng(rows).random(rows * 4096 + 1, np.float32)[1:].reshape(rows, 4096)
        assert_array_equal(session.run(None, {"x": x})[0], 2 * x, strict=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [0, 1, 2, 50] * 10))


def test_a_kernel_cannot_change_its_input_and_unwritten_outputs_are_zero():
    session = built(kernel_spec("if (i % 2) y[i] = x[i]; x[i] = -1;", "__global float* x, __global float* y"))
    for _ in range(3):
        x = np.ones((100, 100), np.float32)
        assert_array_equal(session.run(None, {"x": x})[0].ravel(), np.arange(x.size) % 2)
        assert (x == 1).all()


def test_the_builder_declares_kernels(ops_server):
    graph = Graph()
    source = """__kernel void flip(__global const ushort* x, __global ushort* y) {
        y[get_global_id(0)] = x[get_global_id(0)] ^ 0x8000; }"""
    graph.kernel("Negate", source, args=[{"input": 0}, {"output": 0}], outputs=[{"like": 0}], device="cpu")
    graph.output("y", graph.input("x", "BF16", ["N"]).Negate())
    ops_server.upload("negate", graph.to_onnx())
    assert_allclose(ops_server.infer("negate", {"x": [1.5, -2]})["y"], [-1.5, 2])


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (kernel_spec("y[i] = oops;"), "source:3:9: use of undeclared identifier 'oops'"),
        (kernel_spec(options="-nonsense"), "-nonsense"),
        (kernel_spec(entry="wrok"), "of its source: work"),
        (
            kernel_spec(parameters=f"{IN_OUT}, int n"),
            "3 parameters (__global const float* x, __global float* y, int n)",
        ),
        (kernel_spec(args=[{"output": 0}, {"input": 0}]), "which is const"),
        (kernel_spec(args=[{"dim": "N"}, {"output": 0}]), "which takes input or output"),
        (kernel_spec(inputs={"x": ("FP64", ["N"])}), "which is FP64, to `__global const float* x`"),
        (kernel_spec(layouts=[{"like": 0, "datatype": "INT32"}]), "output 0, which is INT32"),
        (kernel_spec(layouts=[{"like": 0, "shape": ["M"]}]), "uses the size 'M'"),
        (kernel_spec(layouts=[{"datatype": "FP32"}]), "every size given"),
        (kernel_spec(args=[{"input": 0}]), "nothing would write output 0"),
        (kernel_spec(args=[{"input": 0}, {"output": 1}]), "binds output 1"),
        (kernel_spec(args=[{"attribute": "a"}, {"output": 0}]), "no default for 'a'"),
        (kernel_spec(local=[1, 1]), 'as many sizes as "global"'),
        (kernel_spec(language="cuda"), "only language"),
        (kernel_spec(optoins=""), "'options'"),
        (kernel_spec(device="abacus"), "No OpenCL device matches 'abacus'"),
    ],
)
def test_a_faulty_kernel_is_a_422_that_says_why(ops_server, spec, words):
    message = refusal(ops_server, spec)
    assert words in message
    assert "/pocl" not in message


def test_work_sizes_that_the_device_refuses_fail_the_request(ops_server):
    ops_server.upload("groups", kernel_spec(local=[2]))
    assert "global size (3,) and local size (2,)" in failure(ops_server, "groups", {"x": [[1, 2, 3]]})
    assert ops_server.infer("groups", {"x": [[1, 2]]}) == {"y": [[2, 4]]}


@pytest.mark.parametrize(
    ("fault", "status"),
    [("y[i + (1L << 45)] = 1;", 500), ("while (1) ((volatile __global float*) y)[i] += 1;", 504)],
)
def test_a_kernel_that_crashes_or_never_ends_costs_one_request(ops_server, fault, status):
    spec = kernel_spec(f"if (x[i] == 1234) {{ {fault} }} y[i] = x[i];")
    ops_server.upload("faulty", spec, timeout_ms=1000 if status == 504 else 60_000)
    failure(ops_server, "faulty", {"x": [[1234]]}, status)
    if status == 504:  # the restart must not have to fit in the short deadline
        wait_for(lambda: "A run is stuck" in ops_server.log)
        ops_server.http.patch("/models/faulty/settings", json={"timeout_ms": None})
    assert ops_server.infer("faulty", {"x": [[1]]}) == {"y": [[1]]}


def test_every_route_needs_the_flag(ops_server, start_server):
    model = ops_server.http.post("/build", json=EXAMPLE).content
    allowing = start_server("--allow-kernels")
    allowing.upload("stored", model)
    allowing.stop()
    strict = start_server(wait=False)
    outer = {
        "inputs": EXAMPLE["inputs"],
        "nodes": [{"model": "stored", "inputs": {"a": "a", "b": "b"}, "outputs": {"c": "c"}}],
        "outputs": ["c"],
    }
    wait_for(lambda: "--allow-kernels" in strict.http.get("/models/stored").text)
    replies = [
        strict.http.put("/models/k", content=model),
        strict.http.post("/validate", content=model),
        *(strict.http.put("/models/k/spec", json=spec) for spec in (EXAMPLE, outer)),
        *(strict.http.post("/build", json=spec) for spec in (EXAMPLE, outer)),
    ]
    assert [(reply.status_code, "--allow-kernels" in reply.text) for reply in replies] == [(403, True)] * 6


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"Sum2": 5}', '{"Sum2": {"source": 1, "args": [], "outputs": []}}']
)
def test_damaged_kernel_metadata_is_a_422(ops_server, text):
    model = Graph.from_spec(EXAMPLE).to_onnx()
    onnx.helper.set_model_props(model, {METADATA_KEY: text})
    assert ops_server.http.put("/models/damaged", content=model.SerializeToString()).status_code == 422


def test_a_gpu_is_preferred(monkeypatch):
    types = devices.pyopencl().device_type
    platform = SimpleNamespace(name="Acme")
    cpu, gpu = (
        SimpleNamespace(name=n, type=t, platform=platform, version="OpenCL 3.0")
        for n, t in [("Slow", types.CPU), ("Fast", types.GPU)]
    )
    version = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic"
    outdated = SimpleNamespace(name="Slow", type=types.CPU, platform=platform, version=version)
    monkeypatch.setattr(devices, "_devices", lambda: [outdated])
    with pytest.raises(OpError, match="too old for this CPU; install"):
        devices.choose_device("")
    monkeypatch.setattr(devices, "_devices", lambda: [outdated, cpu, gpu])
    assert [devices.choose_device(wanted) for wanted in ("", "CPU", "slow", "acme")] == [gpu, cpu, cpu, gpu]
    monkeypatch.setenv("OPSERVE_OPENCL_DEVICE", "cpu")
    assert [devices.choose_device(wanted) for wanted in ("", "gpu")] == [cpu, gpu]
    monkeypatch.setattr(devices, "_devices", list)
    with pytest.raises(OpError, match="no OpenCL device; install"):
        devices.choose_device("")
