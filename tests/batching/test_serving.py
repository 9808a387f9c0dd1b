"""Models that are easily merged wrongly, or served singly for no reason, through a real server."""

import numpy as np
import pytest

from support.models import oracle, parse
from support.raw_http import together

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def send_together(server, name, model, requests):
    """Checks each answer against the oracle, and gives the number of rows in each request's run."""
    assert server.http.patch(f"/models/{name}/settings", json={"max_delay_ms": 150}).is_success
    bodies = [{"inputs": {key: array.tolist() for key, array in feeds.items()}} for feeds in requests]
    replies = [r.json() for r in together(server, f"/models/{name}/infer?timings=true", bodies)]
    for feeds, reply in zip(requests, replies, strict=True):
        for key, expected in oracle(model, feeds).items():
            np.testing.assert_allclose(np.float32(reply["outputs"][key]), expected, 1e-4, 1e-5)
    return [reply["timings"]["batch_rows"] for reply in replies]


@pytest.mark.parametrize(
    ("opset", "call", "shape"),
    [
        (21, 'Resize <mode="linear"> (x, , scales)', [4]),
        (21, 'Resize <mode="cubic"> (x, , scales)', [4]),
        (21, 'Resize <mode="linear"> (x, , scales)', [2, 2]),
        (9, 'Upsample <mode="linear"> (x, scales)', [4]),
    ],
)
def test_a_nan_does_not_reach_another_caller(server, opset, call, shape):
    scales = np.float32([*[1] * len(shape), 2])
    ports = f"(float{['N', *shape]} x) => (float{['N', *'?' * len(shape)]} y)".replace("'", "")
    model = parse(f"{ports} {{ [blend] y = {call} }}", opset, scales=scales)
    server.upload("blend", model)
    first, poison = np.float32([1, 2, 3, 4]).reshape(1, *shape), np.full((1, *shape), np.nan, np.float32)
    assert np.isnan(oracle(model, {"x": np.concatenate([first, poison])})["y"][0]).any()
    for _ in range(300):
        server.infer("blend", {"x": first.tolist()})
    assert send_together(server, "blend", model, [{"x": first}, {"x": poison}]) == [1, 1]
    batching = server.describe("blend")["batching"]
    assert batching["node"] == "blend"
    assert "can carry a NaN or an infinity across the batch axis" in batching["reason"]


KERAS_LAYER_NORM = """
    (float[N,T,6] x) => (float[N,T,6] y) {
        folded = Reshape(x, channels)  mean = ReduceMean <axes=[0,2,3]> (folded)
        centred = Sub(folded, mean)  squares = Mul(centred, centred)
        variance = ReduceMean <axes=[0,2,3], keepdims=0> (squares)  means = Squeeze(mean, others)
        count = Shape <start=1, end=2> (folded)  ones = Expand(one, count)  zeros = Expand(zero, count)
        normal = BatchNormalization <epsilon=0.001> (folded, ones, zeros, means, variance)
        shape = Shape(x)  y = Reshape(normal, shape)
    }"""
HARMLESS = {
    "layer-norm": (
        parse(
            KERAS_LAYER_NORM,
            15,
            channels=[1, -1, 6, 1],
            others=[0, 2, 3],
            one=np.float32(1),
            zero=np.float32(0),
        ),
        {"x": (5, 6)},
    ),
    "huge-end": (
        parse(
            "(float[N,4] x) => (float[N,2] y) { y = Slice(x, starts, ends) }", starts=[0, 0], ends=[10**9, 2]
        ),
        {"x": (4,)},
    ),
    "older-resize": (
        parse(
            """(float[N,1,2,2] x) => (float[N,1,4,4] y) { y = Resize <mode="nearest", nearest_mode="floor",
            coordinate_transformation_mode="tf_half_pixel_for_nn"> (x, region, scales) }""",
            12,
            region=np.float32([]),
            scales=np.float32([1, 1, 2, 2]),
        ),
        {"x": (1, 2, 2)},
    ),
    "deform-conv": (
        parse(
            "(float[N,2,4,4] x, float[N,8,3,3] at) => (float[N,3,3,3] y) { y = DeformConv(x, w, at) }",
            w=floats(3, 2, 2, 2),
        ),
        {"x": (2, 4, 4), "at": (8, 3, 3)},
    ),
    "col2im": (
        parse(
            "(float[N,8,9] x) => (float[N,2,4,4] y) { y = Col2Im(x, image, block) }",
            image=[4, 4],
            block=[2, 2],
        ),
        {"x": (8, 9)},
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_model_is_batched(server, name):
    model, shapes = HARMLESS[name]
    server.upload(name, model)
    requests = [{key: floats(rows, *shape) for key, shape in shapes.items()} for rows in (1, 3, 2)]
    requests[1]["x"][0] = np.nan
    assert send_together(server, name, model, requests) == [6, 6, 6], server.describe(name)["batching"]


@pytest.mark.parametrize("size", ["N", "?", "streams"])
def test_a_state_with_the_batch_on_its_second_axis_is_named(server, size):
    model = parse(
        f"""(float[N,L] x, float[2,{size},8] state) => (float[N,8] y, float[2,{size},8] next) {{
            by_step = Transpose(x)  steps = Unsqueeze(by_step, last)
            h, c = Split <num_outputs=2> (state)
            all, h2, c2 = LSTM <hidden_size=8> (steps, w, r, , , h, c)
            y = Squeeze(h2, first)  next = Concat <axis=0> (h2, c2)
        }}""",
        first=[0],
        last=[2],
        w=floats(1, 32, 1),
        r=floats(1, 32, 8),
    )
    server.upload("stateful", model)
    requests = [{"x": floats(rows, 5), "state": floats(2, rows, 8)} for rows in (1, 2)]
    assert send_together(server, "stateful", model, requests) == [1, 2]
    assert "on axis 1 of input 'state'" in server.describe("stateful")["batching"]["reason"]
