"""A real server with more models than --max-memory-mb holds. benchmarks/memory.py measures the total."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.holding import FAULTY_OPS, HOLD, answer, ask
from support.models import parse
from support.servers import Server, wait_for
from support.stores import write_tree

LIMIT = 350  # of which the server takes about 135, and a tenth is kept free
NAMES = [f"m{number}" for number in range(12)]


def multiplier(nodes, **initializers):
    """Multiplies `h` by the first entry of `table`, in a way that makes the runtime keep all of that."""
    graph = f"""(float[N,1] x) => (float[N,1] y) <float zero = {{0}}> {{
        {nodes}  nothing = Mul(x, zero)  i = Cast <to = 7> (nothing)  k = Gather(table, i)  y = Mul(h, k)
    }}"""
    return parse(graph, **initializers)


def stored_table(megabytes, value, op="Identity"):
    return multiplier(f"h = {op}(x)", table=np.full(megabytes << 18, value, np.float32))


def computed_table(megabytes):
    """A file of a few bytes, whose table of twos the runtime computes as it loads."""
    nodes = "h = Identity(x)  table = ConstantOfShape <value = float[1] {2}> (size)"
    return multiplier(nodes, size=np.int64([megabytes << 18]))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    files = {f"{name}.onnx": stored_table(10, number) for number, name in enumerate(NAMES)}
    flags = "--models", write_tree(folder / "models", files), "--ops", FAULTY_OPS, "--threads", 2
    with Server(folder, *flags, "--max-memory-mb", LIMIT) as running:
        running.at_start = loaded(running), running.log
        yield running


def loaded(server):
    models = server.http.get("/models").json()["models"]
    return {model["name"] for model in models if model["state"] == "ready"}


def value(server, name):
    return server.infer(name, {"x": [[1]]})["y"][0][0]


def test_a_start_loads_what_fits_and_unloads_nothing(server):
    names, log = server.at_start
    assert 1 < len(names) < len(NAMES)
    assert "Unloaded" not in log
    assert "ERROR" not in log


def test_models_take_turns_and_the_least_recently_used_go(server):
    for number, name in enumerate(NAMES):
        assert value(server, name) == number
        assert value(server, "m0") == 0
    kept = loaded(server) - {"m0"}
    assert 1 < len(kept) < len(NAMES) - 1
    assert kept == set(NAMES[-len(kept) :])
    assert server.describe("m1")["state"] == "idle"
    assert server.http.get("/v2/models/m1/ready").status_code == 200


def test_many_loads_at_once_fail_no_request_and_no_probe(server):
    assert value(server, "m1") == 1
    probes = set()
    with ThreadPoolExecutor(len(NAMES)) as pool:
        answers = [pool.submit(value, server, name) for name in NAMES]
        while not probes or not all(each.done() for each in answers):
            probes |= {server.http.get(f"/v2/{path}/ready").status_code for path in ("health", "models/m1")}
    assert [each.result() for each in answers] == list(range(len(NAMES)))
    assert probes == {200}


def test_a_model_that_cannot_fit_is_refused_with_the_figures_and_unloads_nothing(server):
    assert value(server, "m0") == 0
    before, content = loaded(server), stored_table(125, 1).SerializeToString()
    reply = server.http.put("/models/huge", content=content)
    assert (reply.status_code, reply.json()["problems"][0]["code"]) == (422, "not_enough_memory")
    needed, limit, own = map(int, re.findall(r"\d+", reply.json()["error"]))
    assert limit == LIMIT < needed + own
    assert "raise --max-memory-mb" in reply.json()["error"]
    assert loaded(server) == before


@pytest.mark.parametrize("megabytes", [250, 800])
def test_a_small_file_that_would_take_too_much_is_refused(server, megabytes):
    report = server.http.post("/validate", content=computed_table(megabytes).SerializeToString()).json()
    assert (report["valid"], report["problems"][0]["code"]) == (False, "not_enough_memory")
    assert value(server, "m3") == 3


def test_a_load_waits_for_a_busy_version(server):
    server.upload("large", stored_table(45, 2))
    server.upload("busy", stored_table(45, 2, "user.Obey"))
    assert "large" not in loaded(server)
    with ask(server, "busy", HOLD) as running:
        wait_for((server.store.parent / "holding").exists)
        waiting = ask(server, "large", 4)
        wait_for(lambda: server.describe("busy")["state"] == "idle")  # it has had its time, and drains
        assert server.describe("large")["state"] == "loading"
        (server.store.parent / "go").touch()
        assert answer(running) == 4 * HOLD
    assert answer(waiting) == 8


def test_growth_while_serving_unloads_idle_versions(server):
    graph = """(int64[1] n) => (float y) {
        ones = ConstantOfShape <value = float[1] {1}> (n)  y = ReduceMax <keepdims = 0> (ones)
    }"""
    server.upload("growing", parse(graph))
    for name in NAMES[:4]:
        value(server, name)
    server.infer("growing", {"n": [1]})
    assert {"growing", *NAMES[:4]} <= loaded(server)
    wait_for(lambda: server.infer("growing", {"n": [120 << 18]}) and "m0" not in loaded(server))
    assert "growing" in loaded(server)


def test_a_build_gets_room_too(server):
    spec = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": ["N", 1]}],
        "nodes": [{"model": "m11", "inputs": {"x": "x"}, "outputs": {"y": "y"}}],
        "outputs": ["y"],
    }
    server.upload("outer", spec)
    assert value(server, "outer") == 11
