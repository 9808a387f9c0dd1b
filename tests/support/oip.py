"""The Open Inference Protocol through Triton's own client, and as plain JSON."""

import ml_dtypes
import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype


def triton_inputs(feeds, binary=True, module=triton):
    inputs = []
    for name, array in feeds.items():
        datatype = "BF16" if array.dtype == ml_dtypes.bfloat16 else np_to_triton_dtype(array.dtype)
        inputs.append(module.InferInput(name, list(array.shape), datatype))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    return inputs


def triton_outputs(result):
    outputs = {}
    for described in result.get_response()["outputs"]:
        array = result.as_numpy(described["name"])
        if described["datatype"] == "BYTES":
            texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
            array = np.array(texts, object)
        outputs[described["name"]] = array.reshape(described["shape"])
    return outputs


def triton_infer(server, name, feeds, **options):
    with triton.InferenceServerClient(server.address) as client:
        return triton_outputs(client.infer(name, triton_inputs(feeds), **options))


def tensor(name, shape, data, datatype="FP32"):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def post(server, name, *inputs, **fields):
    return server.http.post(f"/v2/models/{name}/infer", json={"inputs": inputs, **fields})


def outputs_of(reply):
    assert reply.status_code == 200, reply.text
    return {output["name"]: (output["shape"], output["data"]) for output in reply.json()["outputs"]}


def refusal(reply, status=400):
    """The message of an error, after checking its form."""
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == "application/json"
    assert reply.json().keys() >= {"error", "code", "problems"}
    return reply.json()["error"]
