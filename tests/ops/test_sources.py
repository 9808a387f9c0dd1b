"""What --ops and entry points load, and what they refuse."""

import json
import os
import subprocess
import sys

import pytest

from opserve_ops.declarations import OpError
from opserve_ops.registry import load_sources
from support.op_specs import one_node
from support.servers import require_program, run_cli

OP = """
import opserve_ops

@opserve_ops.op(inputs=["FP32"], outputs=[{{"like": 0}}], domain="{domain}")
def {name}(x):
    return x
"""
FOR_A_NEWER_RUNTIME = """
struct Base { void* (**(*get_api)(unsigned))(int, const char*); };
extern "C" void* RegisterCustomOps(void*, Base* base) { return base->get_api(999)[0](1, "unreachable"); }
"""


def write_op(path, name, domain="user"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(OP.format(name=name, domain=domain))
    return path


def list_ops(*sources, **options):
    return run_cli("ops", "--json", *(word for source in sources for word in ("--ops", source)), **options)


def message(result):
    return " ".join(result.stderr.split())


def test_files_modules_and_entry_points(tmp_path):
    packages = tmp_path / "packages"
    write_op(packages / "by_module.py", "ByModule")
    write_op(packages / "by_entry.py", "ByEntry")
    (packages / "plugin-1.dist-info").mkdir()
    (packages / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (packages / "plugin-1.dist-info/entry_points.txt").write_text("[opserve.ops]\nplugin = by_entry\n")
    saved_on_windows = tmp_path / "My Ops.PY"
    saved_on_windows.write_text(OP.format(name="Windows", domain="user"), "utf-8-sig", newline="\r\n")
    write_op(tmp_path / "a/neighbour.py", "Neighbour")
    (tmp_path / "a/main.py").write_text("import neighbour")
    sources = [
        *("by_module", "by_entry", packages / "by_module.py"),  # twice is no clash
        *(saved_on_windows, saved_on_windows, tmp_path / "a/main.py"),
        write_op(tmp_path / "a/ops.py", "First"),
        write_op(tmp_path / "b/ops.py", "Second"),
        write_op(tmp_path / "b/json.py", "Shadow"),
        write_op(tmp_path / "standard.py", "Relu"),
    ]
    result = list_ops(*sources, env={**os.environ, "PYTHONPATH": str(packages)})
    assert result.returncode == 0, result.stderr
    listed = {op["name"] for op in json.loads(result.stdout) if op["domain"] == "user"}
    assert listed == {"ByModule", "ByEntry", "Windows", "Neighbour", "First", "Second", "Shadow", "Relu"}
    assert "is also a standard ONNX op (see `opserve ops Relu`)" in message(result)


def test_a_name_taken_in_the_domain_stops_the_server(tmp_path):
    clash = write_op(tmp_path / "clash.py", "AddVectors", "ai.opserve")
    result = run_cli("serve", "--port", "0", "--ops", clash, cwd=tmp_path, timeout=120)
    assert result.returncode != 0
    assert "ai.opserve.AddVectors is in both opserve and" in message(result)
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("missing.py", None, "There is no file"),
        ("no_such_module", None, "No module named 'no_such_module'"),
        ("raises.py", "\n1 / 0", r"ZeroDivisionError: division by zero \(raises.py, line 2\)"),
        ("typo.py", "def f(:", r"SyntaxError: .*\(typo.py, line 1\)"),
        ("standard.py", OP.format(name="Mine", domain=""), "cannot join the domain"),
        ("text.so", "not a library", "cannot be loaded"),
        ("plain.cpp", "int nothing;", "does not export RegisterCustomOps"),
        ("newer.cpp", FOR_A_NEWER_RUNTIME, "built for a newer runtime"),
    ],
)
def test_a_source_that_cannot_be_used_says_why(tmp_path, monkeypatch, name, content, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    if content:
        (tmp_path / name).write_text(content)
    if name.endswith(".cpp"):
        subprocess.run([require_program("c++"), "-shared", "-fPIC", name, "-o", "lib.so"], check=True)
        name = "lib.so"
    with pytest.raises(OpError, match=words):
        load_sources([name])


def test_a_file_without_ops_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "forgot.py").write_text("def Cube(x): return x ** 3")
    [warning] = load_sources([str(tmp_path / "forgot.py")])
    assert "declares no ops" in warning


def test_onnxruntime_extensions(start_server):
    # Importing it here would switch every later server to the slow protobuf, through the environment.
    script = "import onnxruntime_extensions as e; print(e.get_library_path(), end='')"
    server = start_server("--ops", subprocess.check_output([sys.executable, "-c", script], text=True))
    spec = one_node("StringUpper", {"x": ("BYTES", ["N"])})
    spec["nodes"][0]["domain"] = "ai.onnx.contrib"
    server.upload("upper", {**spec, "outputs": [{"name": "y", "datatype": "BYTES", "shape": ["N"]}]})
    assert server.infer("upper", {"x": ["abc"]}) == {"y": ["ABC"]}


def test_importing_the_package_is_light():
    script = "import sys, opserve_ops; print(opserve_ops.__all__, *sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert loaded.startswith("['library_path', 'load', 'op']")
    assert not {"onnx", "onnxruntime", "pyopencl", "PIL", "tokenizers"} & set(loaded.split())
