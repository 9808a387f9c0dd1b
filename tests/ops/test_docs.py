"""The examples of docs/ops.md, and the op list."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

from opserve_ops.compiled import read_library
from support.models import parse
from support.op_sessions import session_for
from support.op_specs import one_node, refusal
from support.servers import ROOT, Server, require_program, run_cli

PAGE = (ROOT / "docs/ops.md").read_text()
BINCOUNT = one_node("Bincount", {"x": ("INT64", ["N", "L"])}, bins=4)
VALUES = np.random.default_rng(0).integers(-1, 6, (5, 40))
COUNTS = [np.bincount(row[row >= 0], minlength=4)[:4] for row in VALUES]
BUILDER = """
import sys
import opserve_ops
from opserve import Graph
opserve_ops.load(sys.argv[1])
print(Graph().input("x", "INT64", ["N", 9]).Bincount(bins=4).shape)
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the page's files are saved and its commands run."""
    require_program("c++")
    path = tmp_path_factory.mktemp("tutorial")
    (path / "repeat.py").write_text(blocks("python")[0])
    (path / "models/ops").mkdir(parents=True)
    (path / "models/ops/bincount.cpp").write_text(blocks("cpp")[0])
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", blocks("sh")[0]], cwd=path, env=environment, check=True)
    return path


@pytest.fixture(scope="module")
def tutorial(folder):
    with Server(folder, "--ops", "repeat.py", "--ops", "bincount.so") as running:
        yield running


def test_the_page_shows_the_example_file():
    assert blocks("cpp") == [(ROOT / "models/ops/bincount.cpp").read_text()]


def test_one_file_gives_an_op_that_is_served_checked_batched_and_timed(tutorial):
    [output] = tutorial.upload("counts", BINCOUNT)["outputs"]
    assert (output["datatype"], output["shape"][1]) == ("INT64", 4)
    reply = tutorial.post("counts", {"x": VALUES.tolist()}, timings="true").json()
    assert_array_equal(reply["outputs"]["y"], COUNTS)
    assert [node["op"] for node in reply["timings"]["nodes"]] == ["Bincount"]
    assert tutorial.describe("counts")["batching"]["enabled"]
    assert "must be [rows, length], but is [N]" in refusal(
        tutorial, one_node("Bincount", {"x": ("INT64", ["N"])})
    )
    assert tutorial.http.post("/validate", content=tutorial.http.get("/models/counts/onnx").content).json()[
        "valid"
    ]


def test_one_file_gives_an_op_that_is_listed_and_known_to_the_builder(tutorial, folder):
    library = folder / "bincount.so"
    assert tutorial.http.get("/ops/Bincount").json()["backends"] == ["cpp"]
    assert "Counts how often" in run_cli("ops", "Bincount", "--ops", library).stdout
    assert "| attribute | `bins` | int, default 10 |" in python(ROOT / "ops/op_list.py", library)
    assert python("-c", BUILDER, library) == "('N', 4)\n"


def test_one_file_gives_an_op_that_runs_in_other_programs(tutorial, folder):
    portable = tutorial.http.post("/build?portable=true", json=BINCOUNT).content
    assert_array_equal(onnxruntime.InferenceSession(portable).run(None, {"x": VALUES})[0], COUNTS)
    model = onnx.load_from_string(tutorial.http.post("/build", json=BINCOUNT).content)
    assert_array_equal(session_for(model, folder / "bincount.so").run(None, {"x": VALUES})[0], COUNTS)


@pytest.mark.slow
def test_the_build_finds_a_new_file(tmp_path):
    shutil.copytree(ROOT / "ops", tmp_path / "ops")
    shutil.copytree(ROOT / "service", tmp_path / "service")
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    shutil.copy(ROOT / "models/ops/bincount.cpp", tmp_path / "ops/compiled")
    cmake, pybind11 = require_program("cmake"), python("-m", "pybind11", "--cmakedir").strip()
    settings = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11}", "-DOPSERVE_WERROR=ON"]
    subprocess.run([cmake, "-B", "build", *settings], cwd=tmp_path, check=True)
    subprocess.run([cmake, "--build", "build", "--target", "opserve_ops"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(tmp_path / "build/ops/libopserve_ops.so")
    assert {"AddVectors", "Bincount"} < {op.name for op in read_library(library)}


def test_the_python_op(tutorial):
    tutorial.upload("repeat", one_node("Repeat", {"x": ("FP64", ["N", 2])}, times=3))
    assert tutorial.infer("repeat", {"x": [[1, 2]]}) == {"y": [[1, 2, 1, 2, 1, 2]]}


def test_loading_the_library_by_hand():
    names = {}
    exec(blocks("python")[1], names)
    model = parse("(int32[1] a) => (int32[1] c) { c = ai.opserve.AddVectors(a, a) }")
    session = onnxruntime.InferenceSession(model.SerializeToString(), names["options"])
    assert session.run(None, {"a": np.array([4], np.int32)}) == [8]


def test_the_kernel(ops_server):
    ops_server.upload("row_sum", json.loads(blocks("json")[0]))
    request, answer = re.search(r"`(\{.*\})` gives `(\{.*\})`", PAGE).groups()
    assert ops_server.infer("row_sum", json.loads(request)) == json.loads(answer)


def test_the_op_list_is_current():
    assert python(ROOT / "ops/op_list.py") == (ROOT / "docs/op-list.md").read_text(), (
        "run `python ops/op_list.py > docs/op-list.md`"
    )


def test_the_op_lists_example(ops_server):
    spec = re.search(r"```json\n(.*?)```", (ROOT / "docs/op-list.md").read_text(), re.DOTALL)[1]
    ops_server.upload("likeliest", json.loads(spec))
    assert ops_server.infer("likeliest", {"logits": [[0, 3, 1, 4, 2]]})["classes"] == [[3, 1]]
