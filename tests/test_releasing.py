"""The commands of docs/releasing.md, run under traffic."""

import json
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from support.servers import OPSERVE, ROOT, wait_for
from support.stores import write_tree
from support.tabular import WEIGHTS, dense, margin_op, reference

PAGE = (ROOT / "docs/releasing.md").read_text()


def shell(command, folder, **variables):
    path = f"{Path(OPSERVE).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, **variables}
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", command], cwd=folder, env=environment, capture_output=True, text=True
    )


def files():
    rows = np.random.default_rng(0).normal(size=(100, 3))
    checks = {"inputs": {"x": rows.tolist()}, "outputs": {"y": (reference(rows) + 1).tolist()}}
    models = {"first": WEIGHTS, "second": 2 * WEIGHTS, "transposed": WEIGHTS.T}
    return {
        **{
            f"{name}.onnx": dense(weights, "user.Margin").SerializeToString()
            for name, weights in models.items()
        },
        "checks.jsonl": json.dumps(checks),
        "example.json": '{"inputs": {"x": [[1, 2, 3]]}}',
        "ops.py": margin_op(1),
        "new_ops.py": margin_op(5),
    }


def test_the_page_takes_a_model_through_a_pipeline_with_no_failed_request(start_server, tmp_path):
    write_tree(tmp_path, files())
    token = shell(re.search(r"```sh\n(.*?)```", PAGE, re.S)[1], tmp_path).stderr.split()[-1]
    server = start_server("--ops", "ops.py", "--tokens", "tokens.toml")
    server.http.headers["authorization"] = f"Bearer {token}"
    answers, done = [], threading.Event()

    def keep_asking():
        wait_for(lambda: server.http.get("/v2/models/price/ready").is_success or done.is_set())
        while not done.wait(0.005):
            reply = server.post("price", {"x": [[1, 2, 3]]})
            answers.append(
                (reply.json()["version"], reply.json()["outputs"]["y"]) if reply.is_success else reply.text
            )

    sessions = re.findall(r"^\$ (.*\n)((?:[^$`].*\n)*)", PAGE, re.M)
    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for command, shown in sessions:
                result = shell(command, tmp_path, OPSERVE_URL=server.url, OPSERVE_TOKEN=token)
                printed = result.stdout + result.stderr
                assert re.fullmatch(re.escape(shown).replace(r"\.\.\.", "(?s:.*)"), printed), (
                    command + printed
                )
                assert result.returncode == shown.startswith("error")
        finally:
            done.set()
    for caller in callers:
        caller.result()

    row = np.array([[1, 2, 3]])
    first, second = reference(row), 2 * reference(row)
    wanted = [(1, first + 1), (2, second + 1), (1, first + 5), (3, first + 5)]
    assert set(map(repr, answers)) == {repr((version, y.tolist())) for version, y in wanted}
