"""Specs of one node."""


def one_node(op, inputs, outputs=("y",), kernels=None, **attributes):
    """`inputs` gives each name its datatype and shape."""
    spec = {
        "inputs": [
            {"name": name, "datatype": datatype, "shape": shape} for name, (datatype, shape) in inputs.items()
        ],
        "nodes": [
            {
                "op": op,
                "name": "step",
                "inputs": list(inputs),
                "outputs": list(outputs),
                "attributes": attributes,
            }
        ],
        "outputs": list(outputs),
    }
    return {**spec, "kernels": kernels} if kernels else spec


def refusal(server, spec):
    """The messages of the 422 that the spec gets."""
    reply = server.http.put("/models/refused/spec", json=spec)
    assert reply.status_code == 422, reply.text
    return "\n".join(problem["message"] for problem in reply.json()["problems"])


def failure(server, model, inputs, status=400, **query):
    """The error that a request gets."""
    reply = server.post(model, inputs, **query)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]
