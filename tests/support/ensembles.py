"""A Triton repository whose ensemble has three small steps."""

import numpy as np

from support.models import parse

WEIGHTS = np.random.default_rng(0).standard_normal((4, 3), np.float32)


def tensors(side, **dims):
    return " ".join(
        f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {size} }}' for name, size in dims.items()
    )


def step(model, inputs, outputs, version=-1):
    maps = [
        f'{field} {{ key: "{key}" value: "{value}" }}'
        for field, pairs in (("input_map", inputs), ("output_map", outputs))
        for key, value in pairs.items()
    ]
    return f'{{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}'


def ensemble(inputs, outputs, *steps, batch=8):
    ports = f"{tensors('input', **inputs)} {tensors('output', **outputs)}"
    return (
        f'platform: "ensemble" max_batch_size: {batch} {ports} ensemble_scheduling {{ step [ '
        f"{', '.join(steps)} ] }}"
    )


def scale(factor):
    return parse("(float[N, 4] x) => (float[N, 4] y) { y = Mul(x, k) }", 9, k=np.float32(factor))


# All three have another opset, and the same names for their tensors and weights.
MEMBERS = {
    "scale": scale(2),
    "dense": parse("(float[N, 4] x) => (float[N, 3] y) { t = MatMul(x, k)  y = Softmax(t) }", 11, k=WEIGHTS),
    "best": parse(
        "(float[N, 3] x) => (float[N] y) { y = ReduceMax<keepdims = 0>(x, k) }", 18, k=np.int64([1])
    ),
}
REPOSITORY = {
    **{f"{name}/1/model.onnx": model for name, model in MEMBERS.items()},
    "dense/config.pbtxt": (
        'max_batch_size: 8 output { name: "y" data_type: TYPE_FP32 dims: 3 label_filename: "labels.txt" }'
    ),
    "dense/labels.txt": "cat\ndog\nfox\n",
    "pipeline/config.pbtxt": ensemble(
        {"x": 4},
        {"y": 3, "top": 1},
        step("best", {"x": "y"}, {"y": "top"}),
        step("scale", {"x": "x"}, {"y": "t"}),
        step("dense", {"x": "t"}, {"y": "y"}),
    ),
}
