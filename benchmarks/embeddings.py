"""Races /v1/embeddings with all-MiniLM-L6-v2 against Infinity, and against sentence-transformers in a loop.

docs/hub.md has the method.
"""

import base64
import json
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import harness  # noqa: F401 (first, since it turns telemetry off)

# isort: split
import httpx
import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

from harness.arrivals import saturate
from harness.models import add_home_option
from harness.processes import Neighbours, settle
from harness.real_inputs import sentences
from harness.requests import JSON, Request, Traffic, new_id
from harness.samples import Sample, median, take_turns, worst
from harness.targets import Figure, make_parser, no_errors, ratio, show
from opserve import Client
from racing.launch import PROGRAMS, install_with_pytorch, started
from support.servers import Server, run_cli

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
CONVERTED = "Xenova/all-MiniLM-L6-v2"  # the same weights, as ONNX
INFINITY = "infinity-emb[server,torch,optimum,logging]==0.0.78"
EXAMPLES = 500  # the sentences that `optimize` is given, and that the race does not use
LOADS = ((1, 1), (1, 32), (32, 1), (32, 4))  # texts a request, and connections
TARGETS = {"opserve": ("minilm", 1.3), "opserve, INT8": ("minilm-int8", 2.5)}

Side = Callable[[int, int, int], Sample]


def groups(size: int) -> list[list[str]]:
    texts = sentences()[EXAMPLES:]
    return [texts[first : first + size] for first in range(0, len(texts) - size + 1, size)]


def request(model: str, texts: list[str]) -> Request:
    """As the `openai` client sends it."""
    body = {"model": model, "input": texts, "encoding_format": "base64"}
    return Request("/v1/embeddings", json.dumps(body).encode(), JSON, new_id())


def vectors(url: str, model: str) -> np.ndarray:
    with httpx.Client(base_url=url, trust_env=False) as client:
        rows = request(model, groups(64)[0]).send(client).json()["data"]
    return np.array([np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in rows])


def over_http(url: str, pid: int, model: str, size: int, connections: int, seconds: int) -> Sample:
    traffic = Traffic(request(model, texts) for texts in groups(size))
    sample = saturate(url, traffic, connections, seconds).sample()
    settle(pid)
    return sample


@contextmanager
def opserve() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, Client(server.url) as client:
        run_cli("pull", CONVERTED, "--name", "minilm", "--url", server.url, check=True)
        examples = [{"inputs": {"text": [text]}} for text in sentences()[:EXAMPLES]]
        client.optimize("minilm", precision="int8", examples=examples, into="minilm-int8")
        yield server


def flat_copy(home: Path) -> Path:
    """Infinity's ONNX engine does not find a file in a subfolder."""
    (folder := home / "flat-minilm").mkdir(exist_ok=True)
    for file in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(CONVERTED, file), folder / Path(file).name)
    return folder


@contextmanager
def in_a_loop(python: Path, weights: str) -> Iterator[Side]:
    command = [python, PROGRAMS / "loop_sentence_transformers.py", weights]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def sample(size: int, connections: int, seconds: int) -> Sample:
            print(json.dumps({"requests": groups(size), "seconds": seconds}), file=process.stdin, flush=True)
            took = np.array(json.loads(process.stdout.readline()))
            return Sample(1 / took.mean(), 0, *(1000 * np.percentile(took, [50, 99])))

        yield sample


def line_up(stack: ExitStack, home: Path) -> dict[str, Side]:
    python = install_with_pytorch(home, "infinity", [INFINITY])
    weights = snapshot_download(REPOSITORY, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    server = stack.enter_context(opserve())
    servers = {name: (server.url, server.process.pid, model) for name, (model, _) in TARGETS.items()}
    # With small batches it pads less, which is the faster on a CPU.
    for engine, batch in (("optimum", 32), ("optimum", 4), ("torch", 32)):
        job = {"engine": engine, "batch": batch, "model": flat_copy(home) if engine == "optimum" else weights}
        url, pid = stack.enter_context(started(home, "infinity", job, request("minilm", ["A text."])))
        servers[f"Infinity, {engine}, batches of {batch}"] = url, pid, "minilm"
    expected = vectors(server.url, "minilm")
    for name, (url, _, model) in servers.items():
        cosines = (vectors(url, model) * expected).sum(axis=1)
        print(f"  {name}: cosine {cosines.mean():.4f} (worst {cosines.min():.4f})", flush=True)
    sides: dict[str, Side] = {name: partial(over_http, *where) for name, where in servers.items()}
    return sides | {"sentence-transformers": stack.enter_context(in_a_loop(python, weights))}


def race(options: Namespace) -> Iterator[Figure]:
    with ExitStack() as stack:
        sides = line_up(stack, options.home)
        for side in sides.values():
            side(32, 1, 1)
        for size, connections in LOADS:
            neighbours, label = Neighbours(), f"{size} a request at {connections}"
            turns = {name: partial(side, size, connections, options.seconds) for name, side in sides.items()}
            samples = take_turns(turns, options.rounds)
            for name, each in samples.items():
                print(f"  {label}, {name}: {size * median(each).rate:.0f} texts/s; {median(each)}")
            fastest = max(samples.keys() - TARGETS, key=lambda name: median(samples[name]).rate)
            baseline = median(samples[fastest]).rate
            for name, (_, target) in TARGETS.items():
                ours = samples[name]
                detail = f"{ratio(worst(ours).rate, baseline):.2f} at worst; {fastest}{neighbours.remark()}"
                yield Figure(
                    f"{label}: {name}", ratio(median(ours).rate, baseline), "at least", target, detail=detail
                )
                yield no_errors(f"{label}: {name}", median(ours).errors)


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=3, seconds=2)
    add_home_option(parser)
    sys.exit(show(race(parser.parse_args())))
