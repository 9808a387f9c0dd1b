"""Models of one node, and sessions with the registry's ops, for tests that need no server."""

import numpy as np
import onnxruntime
from onnx import helper

from opserve_ops import registry


def model_of(nodes, feeds, outputs):
    """Inputs take the types of `feeds`, and any shape."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype), None)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph(nodes, "test", inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
    opsets = {"": 21, **{node.domain: 1 for node in nodes if node.domain}}
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def session_for(model, library=None, threads=1):
    """With only the ops of `library`, if given, as any other program would load them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # so that ASan sees the end of each buffer
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if library:
        options.register_custom_ops_library(str(library))
    else:
        registry.register(options, model)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
