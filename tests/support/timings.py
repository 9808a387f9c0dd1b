"""Reading a model's timings from a server."""

from support.servers import wait_for


def read_timings(server, name, **query):
    reply = server.http.get(f"/models/{name}/timings", params=query)
    assert reply.status_code == 200, reply.text
    return reply.json()


def sampled(server, name, runs=1):
    """The timings, once they hold that many runs: a sample reaches the server after its reply."""
    return wait_for(lambda: (report := read_timings(server, name))["runs"] >= runs and report, 20)


def profile(server, name, inputs):
    """The nodes of one request's own run by name, and its outputs."""
    reply = server.post(name, inputs, timings="true")
    assert reply.status_code == 200, reply.text
    return {node["name"]: node for node in reply.json()["timings"]["nodes"]}, reply.json()["outputs"]
