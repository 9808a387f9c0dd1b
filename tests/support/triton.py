"""What Triton's tools rely on in a model's /config and metadata."""

import numpy as np
from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import triton_to_np_dtype


def checked_config(client, name):
    """The model's /config, once it has passed Triton's schema and agrees with the metadata."""
    config, metadata = client.get_model_config(name), client.get_model_metadata(name)
    json_format.ParseDict(config, model_config_pb2.ModelConfig())
    batch = [-1] if config["max_batch_size"] else []
    for side in ("input", "output"):
        # PyTriton's client refuses a tensor without dims, and perf_analyzer reads the metadata's shapes.
        assert all(tensor["dims"] for tensor in config[side])
        assert [(t["name"], t["datatype"], t["shape"]) for t in metadata[f"{side}s"]] == [
            (t["name"], t["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES"), batch + t["dims"])
            for t in config[side]
        ]
    for group in config["instance_group"]:
        assert group["name"]
        assert (group["kind"], group["gpus"], group["count"] > 0) == ("KIND_CPU", [], True)
    # perf_analyzer acts on the presence of these, and reads `decoupled` without looking first.
    assert not config.keys() & {"sequence_batching", "ensemble_scheduling", "response_cache"}
    assert config.get("model_transaction_policy", {"decoupled": False}) == {"decoupled": False}
    return config


def feeds_for(config, rows=3, free=2):
    """Inputs made from the config alone, as perf_analyzer makes them."""
    feeds, batch = {}, [rows] if config["max_batch_size"] else []
    for tensor in config["input"]:
        shape = batch + [free if size == -1 else size for size in tensor["dims"]]
        numbers = np.arange(1, 1 + np.prod(shape)).reshape(shape)
        datatype = tensor["data_type"].removeprefix("TYPE_")
        is_text = datatype == "STRING"
        feeds[tensor["name"]] = (
            numbers.astype(str).astype(object) if is_text else numbers.astype(triton_to_np_dtype(datatype))
        )
    return feeds
