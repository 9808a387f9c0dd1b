"""The models that benchmarks serve, and input for them."""

import argparse
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

from harness import ROOT

Feed = dict[str, np.ndarray]
Shape = Sequence[int | str]

FOREST_FEATURES = 30
SMALL_MODELS = tuple(f"mlp{number}" for number in range(1, 21))  # each has weights of its own


def add_home_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--home",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("RACE_HOME") or str(ROOT / "build" / "race"),
        help="where models and peers are kept (default: $RACE_HOME, or build/race)",
    )


class Chain:
    """A model whose every node reads the one before, with seeded random weights."""

    def __init__(self, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def add(self, op: str, *weight_shapes: Sequence[int], **attributes: object) -> "Chain":
        inputs = [self._nodes[-1].output[0] if self._nodes else "input"]
        for shape in weight_shapes:
            scale = np.float32(np.sqrt(2 / np.prod(weight_shapes[0][1:])))  # keeps activations near 1
            inputs.append(f"weight{len(self._weights)}")
            values = self._random.standard_normal(shape, np.float32) * scale
            self._weights.append(numpy_helper.from_array(values, inputs[-1]))
        self._nodes.append(helper.make_node(op, inputs, [f"value{len(self._nodes)}"], **attributes))
        return self

    def dense(self, width: int, new_width: int) -> "Chain":
        return self.add("Gemm", (new_width, width), (new_width,), transB=1)

    def model(self, row: Shape, output_row: Shape) -> onnx.ModelProto:
        self._nodes[-1].output[0] = "output"
        first = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["N", *row])
        last = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["N", *output_row])
        graph = helper.make_graph(self._nodes, "chain", [first], [last], self._weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def mlp(seed: int = 0) -> onnx.ModelProto:
    hidden = Chain(seed).dense(64, 256).add("Relu").dense(256, 256).add("Relu")
    return hidden.dense(256, 10).model([64], [10])


def forest() -> onnx.ModelProto:
    """Its probabilities are a tensor and not the exporter's usual list of maps, which Triton cannot serve."""
    # These take seconds to import, and are needed once.
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType
    from sklearn.ensemble import RandomForestClassifier

    random = np.random.default_rng(0)
    table = random.random((2000, FOREST_FEATURES), np.float32)
    classes = ((table - 0.5) @ random.standard_normal((FOREST_FEATURES, 3))).argmax(axis=1)
    trees = RandomForestClassifier(n_estimators=100, max_depth=10, random_state=0).fit(table, classes)
    inputs = [("input", FloatTensorType([None, FOREST_FEATURES]))]
    return convert_sklearn(trees, initial_types=inputs, options={"zipmap": False}, target_opset=17)


def image() -> onnx.ModelProto:
    chain = Chain()
    for before, after in itertools.pairwise((3, 16, 32, 64, 64)):
        chain.add("Conv", (after, before, 3, 3), (after,), strides=[2, 2], pads=[1, 1, 1, 1]).add("Relu")
    return chain.add("GlobalAveragePool").add("Flatten").dense(64, 10).model([3, 224, 224], [10])


def minilm() -> onnx.ModelProto:
    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def lookup_table(megabytes: int) -> onnx.ModelProto:
    """Large, but cheap to make and to run."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        lookup (int64[N] input) => (float[N, 250] output) { output = Gather(table, input) }""")
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT)
    table.dims.extend([1000 * megabytes, 250])
    table.raw_data = bytes(1_000_000 * megabytes)
    return model


MAKERS: dict[str, Callable[[], onnx.ModelProto]] = {
    "mlp": mlp,
    "minilm": minilm,
    "image": image,
    "forest": forest,
    **{name: functools.partial(mlp, seed) for seed, name in enumerate(SMALL_MODELS, start=1)},
}


def model_file(home: Path, name: str) -> Path:
    """HOME/models/NAME/1/model.onnx, made or downloaded on first use."""
    path = home / "models" / name / "1" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(".partial")
        partial.write_bytes(MAKERS[name]().SerializeToString())
        partial.rename(path)
    return path


def floats(*shape: int, seed: int = 0) -> Feed:
    return {"input": np.random.default_rng(seed).random(shape, np.float32)}


def tokens(length: int, seed: int = 0) -> Feed:
    start, end = 101, 102  # BERT's [CLS] and [SEP]
    ids = np.array([[start, *np.random.default_rng(seed).integers(1000, 30000, length - 2), end]], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def one_row(name: str, seed: int = 0) -> Feed:
    if name == "minilm":
        return tokens(32, seed)
    return floats(1, *{"forest": (FOREST_FEATURES,), "image": (3, 224, 224)}.get(name, (64,)), seed=seed)


def rows(name: str, count: int = 4096) -> Iterator[Feed]:
    return (one_row(name, seed) for seed in range(count))
