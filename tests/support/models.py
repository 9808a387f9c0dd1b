"""Models for tests, and the oracle: the same request run alone in bare ONNX Runtime."""

import functools
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from huggingface_hub import hf_hub_download

import opserve_ops

OPSETS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1, "ai.opserve": 1, "user": 1}


def parse(graph, opset=21, **initializers):
    """A model from ONNX's text syntax, such as `(float[N] x) => (float[N] y) { y = Relu(x) }`."""
    used = {domain: version for domain, version in OPSETS.items() if domain and f"{domain}." in graph}
    imports = ", ".join(f'"{domain}": {version}' for domain, version in {"": opset, **used}.items())
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> test {graph}")
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def bare_session(model):
    """For a ModelProto, its bytes or its path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.register_custom_ops_library(opserve_ops.library_path())
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def oracle(model, feeds):
    session = model if isinstance(model, onnxruntime.InferenceSession) else bare_session(model)
    return dict(zip((o.name for o in session.get_outputs()), session.run(None, feeds), strict=True))


@functools.cache
def minilm_file(name="onnx/model.onnx"):
    """A file of all-MiniLM-L6-v2, such as tokenizer.json or onnx/model_quantized.onnx."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))


def minilm_feeds(rng, length, rows=1):
    ids = rng.integers(1000, 30000, (rows, length))
    ids[:, 0], ids[:, -1] = 101, 102
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
