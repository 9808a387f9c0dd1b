"""Python ops at the C boundary, in this process. .ci/check-native also runs these under ASan and UBSan."""

import gc
import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from opserve_ops import op, registry
from opserve_ops.datatypes import DATATYPES
from opserve_ops.declarations import OpError
from opserve_ops.profiling import profile_run
from opserve_ops.python_ops import declared_ops
from support.op_sessions import model_of, session_for

LARGE = np.arange(100_000, dtype=np.float32)


@pytest.fixture
def host(monkeypatch):
    """Makes a session of one node of the op that was declared last."""

    def make(feeds, inputs=None, before=(), **attributes):
        declared = declared_ops[-1]
        monkeypatch.setitem(registry._registry().ops, ("user", declared.name), declared)
        outputs = [output.name for output in declared.outputs]
        node = helper.make_node(declared.name, inputs or list(feeds), outputs, domain="user", **attributes)
        return session_for(model_of([*before, node], feeds, outputs))

    return make


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300, 70)])
@pytest.mark.parametrize("datatype", [name for name in DATATYPES if name not in ("BF16", "BYTES")])
def test_every_type_and_shape_passes_through(host, datatype, shape):
    op(inputs=[{}], outputs=[{"datatype": datatype}], name="Turn")(lambda x: x.T)
    x = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(DATATYPES[datatype].numpy)
    assert_array_equal(host({"x": x}).run(None, {"x": x})[0], x.T, strict=True)


def test_strings_are_exact(host):
    op(inputs=["BYTES"], outputs=[{"like": 0}], name="Twice")(lambda x: x + x)
    x = np.array([["é日本", ""], ["a\0b", "x" * 1000]], object)
    assert_array_equal(host({"x": x}).run(None, {"x": x})[0], x + x)


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_an_input_is_a_read_only_copy(host, size):
    @op(inputs=["FP32"], outputs=["BOOL", "BOOL"])
    def Look(x):
        return np.bool_(np.shares_memory(x, LARGE)), np.bool_(x.flags.writeable)

    assert host({"x": LARGE}).run(None, {"x": LARGE[:size]}) == [False, False]


class Holder:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize("size", [10, len(LARGE)])
@pytest.mark.parametrize(
    "keep",
    [
        lambda x: x,
        lambda x: x[::-2],
        lambda x: x.reshape(2, -1).T[1:].view(np.uint32),
        lambda x: sliding_window_view(x, 3),
        lambda x: (x[:5], x[5:10]),
        lambda x: Holder(x[3:]),
        memoryview,
    ],
    ids=["whole", "slice", "view of a view", "stride trick", "untracked tuple", "attribute", "memoryview"],
)
def test_a_kept_input_keeps_its_values(host, keep, size):
    kept = []

    @op(inputs=["FP32"], outputs=[{"like": 0}])
    def Hoard(x):
        kept.append(keep(x))
        return x

    session = host({"x": LARGE}, ["negated"], [helper.make_node("Neg", ["x"], ["negated"])])
    for shift in range(3):
        session.run(None, {"x": LARGE[:size] + shift})
    del session
    for shift, value in enumerate(kept):
        assert_array_equal(np.asarray(value), np.asarray(keep(-(LARGE[:size] + shift))))


def test_an_input_that_a_kept_exception_holds_keeps_its_values(host):
    errors = []

    @op(inputs=["FP32"], outputs=[{"like": 0}])
    def Complain(x):
        errors.append(ValueError("no"))
        raise errors[-1]

    feed = LARGE.copy()
    with pytest.raises(InvalidArgument, match="ValueError: no"):
        host({"x": feed}).run(None, {"x": feed})
    feed[:] = 0
    node_frame, op_frame = (frame for frame, _ in traceback.walk_tb(errors[0].__traceback__))
    assert_array_equal(op_frame.f_locals["x"], LARGE)
    assert_array_equal(node_frame.f_locals["inputs"][0], LARGE)


def test_attributes_of_every_kind_arrive(host):
    @op(inputs=["FP32"], outputs=["BYTES"])
    def Show(x, *, i=1, f=0.5, s="", ints=(1,), floats: list[float] = (), required: str, flag=False):
        return json.dumps([i, f, s, ints, floats, required, flag], ensure_ascii=False)

    def shown(**attributes):
        return json.loads(host({"x": LARGE}, **attributes).run(None, {"x": LARGE})[0].item())

    assert shown(required="") == [1, 0.5, "", [1], [], "", 0]
    given = {
        "i": -(2**62),
        "f": 1.5,
        "s": "é\0日",
        "ints": [3, 4],
        "floats": [0.25],
        "required": "r",
        "flag": 1,
    }
    assert shown(**given) == list(given.values())
    with pytest.raises(Exception, match="attribute 'required' must be given as STRING"):
        shown()
    with pytest.raises(OpError, match="no attribute 'flaots'; did you mean 'floats'"):
        shown(required="", flaots=[1.0])


@pytest.mark.parametrize(("inputs", "total"), [(["x"], 1), (["x", "", "x"], 101), (["x", "x"], 11)])
def test_optional_inputs(host, inputs, total):
    @op(inputs=["FP32", {"like": 0}, ["FP32", "FP64"]], outputs=[{"like": 0}])
    def Weigh(a, b=None, c=None):
        return a + (0 if b is None else 10 * b) + (0 if c is None else 100 * c)

    x = np.ones(1, np.float32)
    assert host({"x": x}, inputs).run(None, {"x": x}) == [total]


def test_many_inputs_of_any_type(host):
    op(inputs=[{}] * 4, outputs=[{"like": 1}], name="Second")(lambda a, b, c, d: b)
    feeds = {name: np.ones(2, dtype) for name, dtype in zip("abcd", "fid?", strict=True)}
    assert_array_equal(host(feeds).run(None, feeds)[0], feeds["b"], strict=True)


def test_threads_share_a_session(host):
    op(inputs=["FP32"], outputs=[{"like": 0}], name="Double")(lambda x: x * 2)
    session = host({"x": LARGE})

    def is_right(shift):
        return np.array_equal(session.run(None, {"x": LARGE + shift})[0], 2 * (LARGE + shift))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(200)))


def test_calls_leak_no_objects(host):
    op(inputs=["BYTES", "FP32"], outputs=[{"like": 0}, {"like": 1}], name="Pair")(lambda a, b: (a, b))
    feeds = {"a": np.array(["text"], object), "b": LARGE}
    session = host(feeds)

    def blocks_after(runs):
        for _ in range(runs):
            session.run(None, feeds)
        gc.collect()
        return sys.getallocatedblocks()

    assert -blocks_after(50) + blocks_after(1000) < 500  # a leak adds at least one a run


def test_only_the_run_that_asks_is_profiled(host, tmp_path):
    op(inputs=["FP32"], outputs=[{"like": 0}], name="Timed")(lambda x: x)
    session, options = host({"x": LARGE}), onnxruntime.RunOptions()
    profile_run(options, str(tmp_path / "run"))
    session.run(None, {"x": LARGE}, options)
    session.run(None, {"x": LARGE})
    [trace] = tmp_path.iterdir()
    assert [e["args"]["op_name"] for e in json.loads(trace.read_text()) if e["cat"] == "Node"] == ["Timed"]


def test_profiling_says_when_it_cannot_be_reached():
    with pytest.raises(OpError, match="cannot profile single runs"):
        profile_run(object(), "unused")
