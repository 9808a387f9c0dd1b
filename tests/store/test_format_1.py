"""A store as a server wrote it in format 1. Every later release must open it, so its bytes never change."""

import json
import struct
from hashlib import sha256
from pathlib import Path

from support.servers import run_cli
from support.stores import write_tree
from support.versions import ask, times

# y = Mul(x, k), with k in the file w/k.bin. It is spelt out because the log has its hash.
GRAPH = bytes.fromhex(
    "080a3a7e0a100a01780a016b12017922034d756c3a001204746573742a380802100142016b6a130a086c6f636174696f"
    "6e1207772f6b2e62696e6a0b0a066f66667365741201306a0b0a066c656e67746812013870015a140a0178120f0a0d08"
    "0112090a0312014e0a02080262140a0179120f0a0d080112090a0312014e0a02080242040a001015"
)
FACTORS = {
    "2efcdbf196cc461486856827d6bc3c7c": 10,
    "b26d33e2b4284f6ba7307acfab71d372": 20,
    "d30f3cc2a2e4444c88c24475d76c8c06": 30,
}


def test_a_store_in_format_1_serves_and_takes_changes(start_server, tmp_path):
    files = json.loads(Path(__file__).with_name("format_1.json").read_text())
    for upload, factor in FACTORS.items():
        files[f"files/scale/{upload}/model.onnx"] = GRAPH
        files[f"files/scale/{upload}/w/k.bin"] = struct.pack("<2f", factor, factor)
    write_tree(tmp_path / "store", files)
    server = start_server()

    assert server.http.get("/v2/models").json() == {"models": ["Scale"]}
    described = server.describe("Scale/versions/1")  # not loaded, so this comes from the log
    assert described["versions"] == [1, 2, 3]
    assert described["inputs"] == [{"name": "x", "datatype": "FP32", "shape": ["N", 2]}]
    assert described["batching"]["enabled"]
    assert (described["settings"]["max_queue"], described["settings"]["labels"]) == (
        7,
        {"y": ["chat", "café"]},
    )
    assert (ask(server, "Scale"), ask(server, "Scale/versions/1")) == ((2, 20), (1, 10))

    assert (described["sha256"], described["note"], described["custom_ops"]) == (
        sha256(GRAPH).hexdigest(),
        None,
        [],
    )
    assert described["created"].startswith("2026-12-25T")
    events = server.http.get("/models/Scale/history").json()["events"]
    assert [(event["action"], event["version"]) for event in reversed(events)] == [
        *(("upload", 1), ("upload", 2), ("upload", 3), ("activate", 3)),
        *(("upload", 4), ("delete", 4), ("settings", None), ("activate", 2)),
    ]
    assert {event["caller"] for event in events} == {None}
    assert [event["action"] for event in server.http.get("/models/gone/history").json()["events"]] == [
        "delete",
        "upload",
    ]
    assert run_cli("verify", server.store).returncode == 0

    server.http.patch("/models/Scale/settings", json={"default_version": None}).raise_for_status()
    assert ask(server, "Scale") == (3, 30)
    assert (server.upload("Scale", times(50))["version"], server.upload("gone", times(1))["version"]) == (
        5,
        2,
    )
