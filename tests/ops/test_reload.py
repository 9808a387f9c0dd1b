"""The code of an op is part of a version: its record, its reload, and the copy of a library."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import psutil
import pytest

import opserve_ops
from support.models import parse
from support.servers import OPSERVE, require_program, run_cli, wait_for
from support.specs import node, spec
from support.stores import write_tree
from support.tabular import margin_op
from support.versions import ask, times, traffic

SOURCE = """
#include "opserve/op.h"
extern "C" float amount();
namespace opserve {
namespace {
#define OP(NAME, MORE) struct NAME { \\
  static Declaration declare() { \\
    return {.name = #NAME, .inputs = {{.name = "x", .types = {FP32}}}, \\
            .outputs = {{.name = "y", .types = {FP32}}}}; } \\
  Shapes setup(const Shapes& inputs) const { return inputs; } \\
  void execute(const Call& call) const { \\
    for (int i = 0; i < 2; ++i) \\
      call.outputs[0].data<float>()[i] = call.inputs[0].data<float>()[i] + amount(); } \\
  MORE }; const Registration<NAME> registered##NAME;
OP(Margin, )
OP(Empty, std::string portable() const { return ""; })
OP(Garbled, std::string portable() const { return "y = Relu(x"; })
OP(Unfinished, std::string portable() const { return "z = Relu(x)"; })
OP(Mistaken, std::string portable() const { return "y = Relu(x, x)"; })
}}
"""


def using(op="Margin"):
    return parse(f"(float[1, 2] x) => (float[1, 2] y) {{ y = user.{op}(x) }}")


def reload(server):
    return server.http.post("/ops/reload")


def warnings(server, name):
    return [warning["code"] for warning in server.describe(name)["warnings"]]


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "margin.py").write_text(margin_op(1))
    return path


def test_an_edit_and_a_restart_show_and_stop_a_strict_model(start_server, file):
    first = start_server("--ops", file)
    first.upload("strict", using(), strict=True)
    recorded = first.upload("loose", using())["custom_ops"]
    digest = sha256(file.read_bytes()).hexdigest()
    assert recorded == [{"name": "Margin", "domain": "user", "file": "margin.py", "sha256": digest}]
    stamp = file.stat()
    file.write_text(margin_op(9))
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # as an edit within one second looks to Python

    server = start_server("--ops", file)
    assert (ask(server, "loose"), warnings(server, "loose")) == ((1, 10), ["op_changed"])
    assert server.describe("loose")["custom_ops"] == recorded
    assert ask(server, "strict") == 503
    assert f"margin.py was {digest[:12]}" in server.describe("strict")["error"]
    assert server.http.patch("/models/loose/settings", json={"strict": True}).status_code == 400

    assert server.upload("loose", using())["version"] == 2, "the same file with other code is a new version"
    assert warnings(server, "loose") == []
    file.write_text(margin_op(1))
    reload(server).raise_for_status()
    assert ask(server, "strict") == (1, 2)


def test_a_reload_switches_with_no_failed_request(start_server, file):
    server = start_server("--ops", file)
    server.upload("adds", using())
    with traffic(server, "adds") as answers:
        for amount in (2, 3):
            file.write_text(margin_op(amount) + margin_op(0, "Added"))
            reply = reload(server).json()
            assert ask(server, "adds") == (1, 1 + amount)
    assert answers <= {(1, 2), (1, 3), (1, 4)}
    assert reply["models"] == [{"name": "adds", "version": 1, "switched": True}]
    assert [(op["name"], op["changed"]) for op in reply["ops"]] == [("Margin", True), ("Added", True)]
    assert server.http.get("/ops/Added").status_code == 200
    wait_for(lambda: len(psutil.Process(server.process.pid).children()) == 1)


def test_a_model_without_the_ops_keeps_its_worker(start_server, file):
    server = start_server("--ops", file)
    server.upload("plain", times(2))
    workers = server.workers()
    assert reload(server).json()["models"] == []
    assert (ask(server, "plain"), server.workers()) == ((1, 2), workers)
    processes = server.processes()
    server.stop()
    assert not psutil.wait_procs(processes, 10)[1]


def test_a_refused_reload_leaves_the_old_ops(start_server, file):
    server = start_server("--ops", file)
    server.upload("adds", using())
    faults = {
        "def (": "SyntaxError",
        "import os; os.abort()": "crashed while loading",
        margin_op(1, "Renamed"): "Version 1 of model 'adds' fails with the new ops",
        margin_op("undefined"): "NameError",
    }
    with traffic(server, "adds", 1) as answers:
        for source, said in faults.items():
            file.write_text(source)
            reply = reload(server)
            assert (reply.status_code, reply.json()["code"]) == (422, "reload_refused")
            assert said in reply.json()["error"]
        server.http.patch("/models/adds/settings", json={"strict": True}).raise_for_status()
        file.write_text(margin_op(2))
        assert "Model 'adds' is strict" in reload(server).json()["error"]
    assert answers == {(1, 2)}
    server.upload("later", using())
    assert ask(server, "later") == (1, 2)
    wait_for(lambda: len(psutil.Process(server.process.pid).children()) == 1)


def test_a_change_waits_for_a_reload_that_is_under_way(start_server, file, tmp_path):
    server = start_server("--ops", file)
    server.upload("adds", using())
    began = tmp_path / "began"
    file.write_text(f"import time\nopen({str(began)!r}, 'w').close()\ntime.sleep(0.5)\n{margin_op(2)}")
    with ThreadPoolExecutor(1) as pool:
        reloading = pool.submit(reload, server)
        wait_for(began.exists)
        assert server.http.patch("/models/adds/settings", json={"strict": True}).status_code == 400
    assert (reloading.result().status_code, ask(server, "adds")) == (200, (1, 3))


def test_an_op_that_refuses_made_up_input_may_not_fail_in_a_new_way(start_server, file):
    file.write_text(margin_op("int('real input only')"))
    server = start_server("--ops", file)
    server.upload("choosy", using())
    assert reload(server).status_code == 200
    file.write_text(margin_op("undefined"))
    assert "NameError" in reload(server).json()["error"]


def test_an_upload_says_that_the_file_is_newer(start_server, file):
    """By switching a link, as Kubernetes updates a ConfigMap."""
    (link := file.parent / "current").symlink_to(".")
    server = start_server("--ops", link / file.name)
    write_tree(file.parent, {f"next/{file.name}": margin_op(2) + margin_op(0, "Added")})
    link.unlink()
    link.symlink_to("next")
    assert [problem["code"] for problem in server.upload("old", using())["problems"]] == ["ops_not_reloaded"]
    assert server.upload("plain", times(1))["problems"] == []
    for model, query in ((using(), {"strict": True}), (using("Added"), {})):
        reply = server.http.put("/models/new", content=model.SerializeToString(), params=query)
        assert reply.status_code == 422
        assert "margin.py has changed since the server loaded it" in reply.text


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A library of ops that needs one neighbour beside it, which needs another in a folder further up."""
    compiler, folder = require_program("c++"), tmp_path_factory.mktemp("libraries")
    headers = Path(opserve_ops.library_path()).with_name("include")
    write_tree(
        folder,
        {"ops/ops.cpp": SOURCE, "ops/near.cpp": 'float far(); extern "C" float amount() { return far(); }'},
    )
    commands = [
        *(
            f"-x c++ - -o {name} <<< 'float far() {{ return {n}; }}'"
            for name, n in (("lib/libfar.so", 1), ("new.so", 7))
        ),
        "ops/near.cpp -o ops/libnear.so -Llib -lfar -Wl,-rpath,'$ORIGIN/../lib'",
        f"-std=c++20 -I {headers} ops/ops.cpp -o ops/ops.so -Lops -lnear -Wl,-rpath,'$ORIGIN'",
    ]
    (folder / "lib").mkdir()
    for command in commands:
        subprocess.run(["bash", "-c", f"{compiler} -shared -fPIC {command}"], cwd=folder, check=True)
    return folder


def test_libraries_may_be_overwritten_while_they_are_loaded(start_server, built, tmp_path):
    shutil.copytree(built, folder := tmp_path / "my ops")
    write_tree(folder, {"share/table.txt": "near"})
    server = start_server("--ops", folder / "ops/ops.so", env={"PATH": str(Path(OPSERVE).parent)})
    mapped = {Path(each.path) for each in server.processes()[0].memory_maps()}
    [copy] = [path for path in mapped if path.name == "ops.so"]
    assert (copy.parent / "../share/table.txt").read_text() == "near"
    server.upload("before", using())
    libraries = ["ops/ops.so", "ops/libnear.so", "lib/libfar.so"]
    for name in libraries:
        (folder / name).write_bytes(b"half copied")
    server.upload("after", using())
    assert (ask(server, "before"), ask(server, "after")) == ((1, 2), (1, 2))
    assert reload(server).status_code == 422

    for name in libraries:
        shutil.copyfile(built / name.replace("lib/libfar.so", "new.so"), folder / name)
    reload(server).raise_for_status()
    assert ask(server, "before") == (1, 8)


def test_a_portable_build_names_each_op_that_it_cannot_replace(built, tmp_path):
    ops = ["Margin", "Empty", "Garbled", "Unfinished", "Mistaken"]
    nodes = [node(op, ["x"], op) for op in ops]
    (tmp_path / "spec.json").write_text(json.dumps(spec(*nodes, outputs=ops)))
    command = "build", tmp_path / "spec.json", "-o", tmp_path / "out.onnx", "--ops", built / "ops/ops.so"
    result = run_cli(*command, "--portable")
    assert (result.returncode, (tmp_path / "out.onnx").exists()) == (1, False)
    assert [op in line for op, line in zip(ops, result.stderr.splitlines(), strict=True)] == [True] * 5
    assert run_cli(*command).returncode == 0
