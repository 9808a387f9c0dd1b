"""Races what `opserve optimize` makes of real models against native Triton serving the original files.

    python benchmarks/optimized.py --triton-backend FOLDER [--parts minilm sst2 resnet18]

Triton also serves the runtime's own `quantize_dynamic` of each model. docs/optimize.md has the method.
"""

import json
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness import ROOT  # first, since it turns telemetry off

# isort: split
import numpy as np
from onnxruntime.quantization import QuantType, quantize_dynamic

from exporting.sources import PYTORCH, exported
from harness.models import Feed, add_home_option, model_file
from harness.processes import Neighbours
from harness.real_inputs import crop, token_ids
from harness.samples import median, take_turns, worst
from harness.targets import Figure, make_parser, no_errors, ratio, run_parts
from opserve import Client
from racing.bare import open_sessions
from racing.contestants import NATIVE, line_up
from racing.launch import install
from racing.native import add_backend_option, fault_in
from racing.search import best
from racing.workloads import CONNECTIONS, Workload
from support.servers import Server

sys.path.insert(0, str(ROOT / "models" / "pipelines"))

BATCH_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class RealWorkload(Workload):
    """`optimize` is given the first `examples` rows. The race and the figures here use only the others."""

    row: Callable[[int], Feed]
    examples: int
    slow: bool = True

    def calls(self, count: int) -> Iterator[tuple[str, Feed]]:
        return ((self.models[0], self.row(self.examples + number)) for number in range(count))

    def variant(self, suffix: str, **changes: object) -> "RealWorkload":
        return replace(self, name=f"{self.name}-{suffix}", models=(f"{self.models[0]}-{suffix}",), **changes)


def place(home: Path, name: str) -> Path:
    (folder := home / "models" / name / "1").mkdir(parents=True, exist_ok=True)
    return folder / "model.onnx"


def optimized(
    home: Path, workload: RealWorkload, precision: str, classes: int, **bounds: float
) -> RealWorkload:
    """Where nothing is stored, opserve goes on serving the original."""
    [name], result = workload.models, workload.variant(precision)
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, Client(server.url) as client:
        client.upload(name, model_file(home, name))
        client.configure(name, labels={"logits": list(map(str, range(classes)))} if classes else None)
        examples = ({"inputs": workload.row(number)} for number in range(workload.examples))
        reply = client.optimize(name, precision=precision, examples=examples, activate=True, **bounds)
        client.download(name, place(home, result.models[0]).parent)
    report = reply["optimization"]
    kept = [step["name"] for step in report["steps"] if step["kept"]]
    print(
        f"  {result.name}: {report['reason'] or kept}", json.dumps([report["speedup"], report.get("layers")])
    )
    return result


def dynamic(home: Path, workload: RealWorkload) -> RealWorkload:
    """Its answers depend on the batch, so they cannot be checked. ConvInteger takes no signed weights."""
    result = workload.variant("dynamic", is_checked=False)
    if not (file := place(home, result.models[0])).exists():
        weights = QuantType.QUInt8 if workload.binary else QuantType.QInt8
        quantize_dynamic(model_file(home, workload.models[0]), file, weight_type=weights)
    return result


def answers(home: Path, workload: RealWorkload, rows: int) -> np.ndarray:
    """From runs of up to `rows` inputs of one shape, as Triton would merge them. Tokens are pooled."""
    [session] = open_sessions(home, workload, workload.threads).values()
    feeds = [feed for _, feed in workload.calls(workload.different)]
    shapes, found = [next(iter(feed.values())).shape for feed in feeds], {}
    for shape in set(shapes):
        alike = [number for number, own in enumerate(shapes) if own == shape]
        for numbers in (alike[first : first + rows] for first in range(0, len(alike), rows)):
            [output] = session.run(
                None, {name: np.concatenate([feeds[n][name] for n in numbers]) for name in feeds[0]}
            )
            found |= dict(zip(numbers, output.mean(axis=1) if output.ndim == 3 else output, strict=True))
    return np.array([found[number] for number in range(len(feeds))])


def closeness(new: np.ndarray, old: np.ndarray) -> tuple[np.ndarray, float]:
    """Each row's cosine, and the percentage of rows with the same top class."""
    cosines = (new * old).sum(axis=1) / np.linalg.norm(new, axis=1) / np.linalg.norm(old, axis=1)
    return cosines, 100 * float((new.argmax(axis=1) == old.argmax(axis=1)).mean())


def errors(
    home: Path, original: RealWorkload, ours: RealWorkload, theirs: RealWorkload
) -> tuple[np.ndarray, float]:
    """Prints both models' figures, and gives ours."""
    expected, found = answers(home, original, 1), {}
    for workload in (ours, theirs):
        alone, batched = (answers(home, workload, rows) for rows in (1, BATCH_ROWS))
        for how, given in (("alone", alone), ("batched", batched)):
            cosines, same = found[workload, how] = closeness(given, expected)
            print(
                f"  {workload.name}, {how}: cosine {cosines.mean():.4f} (worst {cosines.min():.4f}), "
                f"top class {same:.1f}%"
            )
        moved = np.linalg.norm(batched - alone, axis=1) / np.linalg.norm(alone, axis=1)
        print(
            f"  {workload.name}: batching moves a row by {moved.mean():.2g} (worst {moved.max():.2g})",
            flush=True,
        )
    return found[ours, "alone"]


def race(
    options: Namespace, original: RealWorkload, entries: dict[str, RealWorkload], target: float
) -> Iterator[Figure]:
    opserve, triton = line_up(["opserve", NATIVE], options.triton_backend)
    install(options.home, triton.program, triton.requirements)
    sides = {
        "Triton": (triton, original),
        "Triton, optimised by quantize_dynamic": (triton, entries["dynamic"]),
    }
    sides |= {
        f"opserve, optimised as {precision}": (opserve, entries[precision]) for precision in ("exact", "int8")
    }
    for connections in CONNECTIONS:
        chosen = {name: best(options.home, *side, connections, again=None) for name, side in sides.items()}
        with ExitStack() as stack:
            turns = {}
            for name, (contestant, workload) in sides.items():
                sampler = stack.enter_context(contestant.running(options.home, workload, chosen[name]))
                sampler.warm_up(connections)
                turns[name] = partial(sampler.top_rate, connections, options.seconds)
            neighbours = Neighbours()
            samples = take_turns(turns, options.rounds)
        label, baseline = f"{original.name} at {connections}", median(samples["Triton"]).rate
        for name, each in samples.items():
            lead = ratio(median(each).rate, baseline)
            print(f"  {label}, {name}: {median(each)}; {lead:.2f} x{neighbours.remark()}")
        for precision, least in (("exact", 1), ("int8", target)):
            ours = samples[name := f"opserve, optimised as {precision}"]
            detail = f"{ratio(worst(ours).rate, baseline):.2f} in the worst sample"
            yield Figure(
                f"{label}: {name}, against Triton",
                ratio(median(ours).rate, baseline),
                "at least",
                least,
                detail=detail,
            )
            yield no_errors(f"{label}: {name}", median(ours).errors)


def entries_for(
    home: Path, workload: RealWorkload, classes: int = 0, **bounds: float
) -> dict[str, RealWorkload]:
    entries = {
        precision: optimized(home, workload, precision, classes, **bounds) for precision in ("exact", "int8")
    }
    return entries | {"dynamic": dynamic(home, workload)}


def sentence(names: tuple[str, ...], number: int) -> Feed:
    ids = token_ids()[number]
    return dict(zip(names, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=False))


def text_workload(model: str, *inputs: str) -> RealWorkload:
    row = partial(sentence, ("input_ids", "attention_mask", *inputs))
    return RealWorkload(
        f"{model}-sentences", (model,), (BATCH_ROWS,), (), row=row, examples=500, different=700
    )


def minilm(options: Namespace) -> Iterator[Figure]:
    workload = text_workload("minilm", "token_type_ids")
    entries = entries_for(options.home, workload)
    cosines, _ = errors(options.home, workload, entries["int8"], entries["dynamic"])
    yield Figure("minilm, optimised as int8: mean cosine", 100 * float(cosines.mean()), "at least", 99, "%")
    yield from race(options, workload, entries, 2)


def sst2(options: Namespace) -> Iterator[Figure]:
    if not (file := place(options.home, "sst2")).exists():
        shutil.copy(*exported(options.home, "distilbert", PYTORCH, environment="pytorch"), file)
    workload = text_workload("sst2")
    entries = entries_for(options.home, workload, classes=2)
    _, same = errors(options.home, workload, entries["int8"], entries["dynamic"])
    yield Figure("sst2, optimised as int8: labels unchanged", same, "at least", 99, "%")
    yield from race(options, workload, entries, 2)


def resnet18(options: Namespace) -> Iterator[Figure]:
    from resnet18 import resnet18 as build

    if not (file := place(options.home, "resnet18")).exists():
        file.write_bytes(build().to_onnx().SerializeToString())

    def row(number: int) -> Feed:
        return {"images": crop(options.home, number)}

    workload = RealWorkload(
        "resnet18-photos", ("resnet18",), (BATCH_ROWS,), (), binary=True, row=row, examples=40, different=100
    )
    # Many crops show nothing that ImageNet has a class for, so their top class is a near tie.
    entries = entries_for(options.home, workload, classes=1000, min_agreement=0)
    errors(options.home, workload, entries["int8"], entries["dynamic"])
    yield from race(options, workload, entries, 1.5)


if __name__ == "__main__":
    parser = make_parser(__doc__, rounds=3, seconds=2)
    add_home_option(parser)
    add_backend_option(parser)
    backend = parser.parse_known_args()[0].triton_backend
    if fault := fault_in(backend) if backend else "Give Triton's native ONNX back end in --triton-backend.":
        parser.error(fault)
    sys.exit(run_parts(parser, [minilm, sst2, resnet18]))
