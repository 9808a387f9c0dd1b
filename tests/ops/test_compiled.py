"""The compiled ops in bare ONNX Runtime, on each vector path, against NumPy and their standard-op forms.

.ci/check-native also runs this file under ASan and UBSan.
"""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException

import opserve_ops
from opserve_ops import registry
from opserve_ops.compiled import vector_instructions
from opserve_ops.declarations import OpError, TensorInfo
from support.op_sessions import model_of, session_for

ALL_PATHS = ["baseline", "avx2", "avx512"]
PATHS = ALL_PATHS[: ALL_PATHS.index(vector_instructions()) + 1]

seeds = st.integers(0, 2**32)
rows = st.integers(0, 3)
lengths = st.integers(0, 70)  # every remainder of the widest vector loop
oddities = st.sampled_from([(), (), (np.nan,), (np.inf,), (-np.inf,), (0.0, -0.0), (np.nan, -np.inf)])


@pytest.fixture(scope="module", params=PATHS)
def library(request, tmp_path_factory):
    """A library chooses its path once, so each path gets a copy."""
    path = shutil.copy(opserve_ops.library_path(), tmp_path_factory.mktemp(request.param))
    chosen = ctypes.CDLL(path).OpserveSimdV1
    chosen.restype = ctypes.c_char_p
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPSERVE_SIMD", request.param)
        assert chosen().decode() == request.param
    return path


def declared(name):
    return registry.declarations()["ai.opserve", name]


def run(library, name, *arrays, **attributes):
    op = declared(name)
    feeds = dict(zip((p.name for p in op.inputs), arrays, strict=True))
    outputs = [p.name for p in op.outputs]
    node = helper.make_node(name, list(feeds), outputs, domain="ai.opserve", **attributes)
    return session_for(model_of([node], feeds, outputs), library, threads=2).run(None, feeds)


def run_portable(name, *arrays, **attributes):
    function = declared(name).portable(attributes)
    assert {node.domain for node in function.node} == {""}
    feeds = dict(zip(function.input, arrays, strict=True))
    return session_for(model_of(function.node, feeds, function.output)).run(None, feeds)


def floats(rng, shape, odd=(), dtype=np.float32):
    array = rng.standard_normal(shape).astype(dtype)
    for value in odd:
        array[rng.random(shape) < 0.05] = value
    return array


@given(seeds, st.lists(lengths, max_size=2), st.sampled_from(["f4", "f8", "i4", "i8"]), oddities)
@example(0, [3, 100_003], "f4", ())
def test_add_vectors(library, seed, shape, dtype, odd):
    rng = np.random.default_rng(seed)
    if dtype[0] == "i":  # the whole range, so that sums wrap
        a, b = (rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) for _ in "ab")
    else:
        a, b = (floats(rng, shape, odd, dtype) for _ in "ab")
    [ours] = run(library, "AddVectors", a, b)
    assert_array_equal(ours, np.add(a, b), strict=True)
    assert_array_equal(ours, run_portable("AddVectors", a, b)[0], strict=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@given(
    seeds, rows, st.integers(0, 9), lengths, st.sampled_from(["i8", "i4", "?", "f4"]), st.booleans(), oddities
)
@example(0, 7, 129, 385, "i8", True, ())
def test_mean_pool(library, seed, count, length, width, mask_type, normalize, odd):
    rng = np.random.default_rng(seed)
    tokens = floats(rng, (count, length, width), odd)
    mask = (rng.random((count, length)) < rng.choice([0, 0.5, 1], (count, 1))).astype(mask_type)
    expected = (tokens * mask[..., None].astype("f8")).sum(1) / np.maximum(mask.sum(1, keepdims=True), 1e-9)
    if normalize:
        expected /= np.maximum(np.linalg.norm(expected, axis=1, keepdims=True), 1e-12)
    [ours] = run(library, "MeanPool", tokens, mask, normalize=int(normalize))
    assert_allclose(ours, expected.astype("f4"), atol=1e-5, strict=True)
    assert_allclose(
        ours, run_portable("MeanPool", tokens, mask, normalize=normalize)[0], atol=1e-5, strict=True
    )


def test_padding_changes_no_bit_of_a_mean(library):
    tokens = floats(np.random.default_rng(0), (2, 21, 67))
    mask = np.tile(np.arange(21) < 13, (2, 1))
    padded = run(library, "MeanPool", tokens, mask, normalize=1)
    assert_array_equal(padded, run(library, "MeanPool", tokens[:, :13], mask[:, :13], normalize=1))


@given(seeds, rows, st.integers(0, 5), lengths, st.integers(1, 5), st.sampled_from([1 / 255, 1.0]))
@example(0, 3, 225, 227, 3, 1 / 255)
def test_image_normalize(library, seed, count, height, width, channels, scale):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (count, height, width, channels), np.uint8)
    mean, std = rng.uniform(0.2, 1, (2, channels)).tolist()
    expected = ((pixels * scale - mean) / std).transpose(0, 3, 1, 2).astype("f4")
    [ours] = run(library, "ImageNormalize", pixels, mean=mean, std=std, scale=scale)
    [standard] = run_portable("ImageNormalize", pixels, mean=mean, std=std, scale=scale)
    assert_allclose(ours, expected, rtol=1e-6, atol=1e-6, strict=True)
    assert_allclose(ours, standard, rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@given(
    seeds,
    st.lists(rows, min_size=1, max_size=2),
    st.integers(1, 200),
    st.integers(1, 200),
    oddities,
    st.sampled_from([0, 1, 8, 1000, 1e30]),
    st.booleans(),
)
@example(0, [5], 50_257, 50, (), 3, False)
@example(0, [2], 100, 100, (), 8, True)
def test_softmax_top_k(library, seed, leading, classes, k, odd, spread, tied):
    k = min(k, classes)
    logits = floats(np.random.default_rng(seed), (*leading, classes), odd) * np.float32(spread)
    logits = logits.round() if tied else logits
    order = np.argsort(-np.where(np.isnan(logits), -np.inf, logits), stable=True)[..., :k]
    exps = np.exp(logits.astype("f8") - logits.max(-1, keepdims=True))
    expected = np.take_along_axis(exps / exps.sum(-1, keepdims=True), order, -1).astype("f4")
    probabilities, indices = run(library, "SoftmaxTopK", logits, k=k)
    assert_array_equal(indices, order, strict=True)
    assert_allclose(probabilities, expected, rtol=1e-5, atol=1e-37, strict=True)
    if np.isfinite(logits).all():  # ONNX leaves the rest open
        standard = run_portable("SoftmaxTopK", logits, k=k)
        assert_allclose(probabilities, standard[0], rtol=1e-4, atol=1e-30)
        assert_array_equal(indices, standard[1])


def int8_layer(rng, steps):
    """Int8MatMul's constants for a matrix of integers, packed one by one."""
    width, columns = steps.shape
    weights = rng.integers(0, 256, (-(-columns // 32), -(-width // 4), 32, 4), np.uint8)  # padding is ignored
    for (row, column), step in np.ndenumerate(steps):
        weights[column // 32, row // 4, column % 32, row % 4] = step + 128
    return np.ones(width, np.float32), weights, floats(rng, columns), floats(rng, columns)


@given(
    seeds, st.lists(st.integers(0, 10), min_size=1, max_size=2), st.integers(1, 70), lengths, st.booleans()
)
@example(0, [1100], 130, 70, False)
def test_int8_mat_mul(library, seed, leading, width, columns, is_extreme):
    """Rows of whole steps lose nothing. The extreme ones would saturate a sum of two products in 16 bits."""
    rng = np.random.default_rng(seed)
    draw = rng.choice if is_extreme else lambda ends, shape: rng.integers(*ends, shape, endpoint=True)
    steps, x = draw((-128, 127), (width, columns)), draw((-127, 127), (*leading, width))
    x[..., 0] = 127
    _, weights, scales, bias = int8_layer(rng, steps)
    gains, sizes = 2.0 ** rng.integers(-3, 3, width), 2.0 ** rng.integers(-9, 9, (*leading, 1))
    arrays = (x * sizes / gains).astype("f4"), gains.astype("f4"), weights, scales, bias
    expected = x @ steps * sizes * scales + bias
    assert_allclose(run(library, "Int8MatMul", *arrays)[0], expected, rtol=1e-5, atol=1e-5)
    if expected.size:
        assert_allclose(run_portable("Int8MatMul", *arrays)[0], expected, rtol=1e-5, atol=1e-5)


def test_no_row_changes_a_bit_of_another_in_int8(library):
    rng = np.random.default_rng(0)
    x, steps = floats(rng, (21, 50)), rng.integers(-127, 128, (50, 40))
    x[0, 3], x[1, 4], x[2], x[3], x[4] = np.nan, -np.inf, 0, 1e30 * x[3], 1e-42
    _, _, scales, bias = layer = int8_layer(rng, steps)
    [together] = run(library, "Int8MatMul", x, *layer)
    assert_array_equal(
        together, np.concatenate([run(library, "Int8MatMul", row[None], *layer)[0] for row in x])
    )
    assert not np.isfinite(together[:2]).any()
    assert_array_equal(together[2], bias)
    exact = x[3:].astype("f8") @ steps * scales + bias
    assert (np.linalg.norm(together[3:] - exact, axis=1) < 0.02 * np.linalg.norm(exact, axis=1)).all()


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "arrays", "attributes", "message"),
    [
        ("AddVectors", [zeros(2, 3), zeros(3)], {}, r"equal shapes, but have \[2, 3\] and \[3\]"),
        ("AddVectors", [zeros(2, 3), zeros(3, 2)], {}, "equal shapes"),
        (
            "Int8MatMul",
            [zeros(2, 3), zeros(4), zeros(1, 1, 32, 4, dtype="u1"), zeros(2), zeros(2)],
            {},
            "x must be",
        ),
        (
            "Int8MatMul",
            [zeros(2, 4), zeros(4), zeros(1, 1, 32, 4, dtype="u1"), zeros(2), zeros(3)],
            {},
            "and bias",
        ),
        (
            "Int8MatMul",
            [zeros(2, 5), zeros(5), zeros(1, 1, 32, 4, dtype="u1"), zeros(2), zeros(2)],
            {},
            r"be \[1, 2, 32, 4\]",
        ),
        ("MeanPool", [zeros(2, 3, 4), zeros(2, 4)], {}, r"they are \[2, 3, 4\] and \[2, 4\]"),
        ("MeanPool", [zeros(2, 3), zeros(2, 3)], {}, "embeddings must be"),
        ("ImageNormalize", [zeros(1, 3, 8, 8, dtype="u1")], {}, r"height, width, 3\].* is \[1, 3, 8, 8\]"),
        ("ImageNormalize", [zeros(1, 8, 8, 3, dtype="u1")], {"mean": [0.5]}, "have 1 and 3"),
        ("ImageNormalize", [zeros(1, 8, 8, 1, dtype="u1")], {"mean": [0.5], "std": [0.0]}, "must not be 0"),
        ("SoftmaxTopK", [zeros(2, 4)], {}, "at least k = 5 classes"),
        ("SoftmaxTopK", [zeros(9)], {}, r"must be \[rows"),
        ("SoftmaxTopK", [zeros(2, 4)], {"k": 0}, "at least 1"),
        ("SoftmaxTopK", [zeros(2, 4)], {"k": 2.0}, "attribute 'k' must be"),
    ],
)
def test_a_run_and_a_build_refuse_the_same_misuse(name, arrays, attributes, message):
    with pytest.raises((InvalidArgument, RuntimeException), match=f"{name}.*{message}"):
        run(opserve_ops.library_path(), name, *arrays, **attributes)
    with pytest.raises(OpError, match=message):
        declared(name).infer([TensorInfo(None, array.shape) for array in arrays], attributes)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("AddVectors", [(None, ("N", None)), ("INT32", (None, 3))], [("INT32", ("N", 3))]),
        ("AddVectors", [("FP64", None), (None, (2,))], [("FP64", None)]),
        ("MeanPool", [("FP32", ("N", "L", 384)), ("INT64", ("N", "L"))], [("FP32", ("N", 384))]),
        ("ImageNormalize", [("UINT8", ("N", "H", 5, None))], [("FP32", ("N", 3, "H", 5))]),
        ("SoftmaxTopK", [("FP32", ("N", "C"))], [("FP32", ("N", 5)), ("INT64", ("N", 5))]),
    ],
)
def test_inference_carries_names_over(name, inputs, outputs):
    assert declared(name).infer([TensorInfo(*given) for given in inputs], {}) == outputs


def test_the_library_needs_neither_python_nor_the_runtime():
    symbols = subprocess.check_output(["nm", "-D", "-u", opserve_ops.library_path()], text=True)
    assert "getenv" in symbols
    assert not [line for line in symbols.splitlines() if line.split()[-1].startswith(("Py", "_Py", "Ort"))]
