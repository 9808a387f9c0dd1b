"""The share of real exports that are batched, among those whose rows are independent.

python benchmarks/exports.py [--parts pytorch keras scikit_learn magika]

Each exporter is installed in an environment of its own under --home, and exports models with random weights.
They are kept there, so only the first run is slow. Exits with 1 if a target is missed.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from exporting.independence import requests_for, rows_are_independent
from exporting.sources import PYTORCH, exported, published_magika_models
from harness.models import add_home_option
from harness.servers import serving
from harness.targets import Figure, make_parser, ratio, run_parts


def verdict_of(file: Path, server) -> dict:
    """After a few real requests, which decide it for a model that takes no made-up input."""
    for feeds in requests_for(file):
        server.infer(file.stem, {name: array.tolist() for name, array in feeds.items()})
    return server.describe(file.stem)["batching"]


def shares(source: str, files: list[Path]) -> Iterator[Figure]:
    independent, batched = set(), set()
    for file in files:
        with serving({file.stem: file}) as server:
            verdict = verdict_of(file, server)
        batched |= {file} if verdict["enabled"] else set()
        independent |= {file} if rows_are_independent(file) else set()
        if file not in batched & independent:
            rows = "independent" if file in independent else "not independent"
            print(f"  {file.stem}: rows are {rows}. {verdict['reason']}", flush=True)
    found, mixing = len(batched & independent), len(files) - len(independent)
    share, detail = 100 * ratio(found, len(independent)), f"{found} of {len(independent)}"
    yield Figure(f"{source}: batched, of those with independent rows", share, "at least", 100, "%", detail)
    yield Figure(
        f"{source}: batched, of the others", len(batched - independent), "at most", 0, "", f"of {mixing}"
    )


def pytorch(options: Namespace) -> Iterator[Figure]:
    return shares("PyTorch", exported(options.home, "pytorch", PYTORCH))


def keras(options: Namespace) -> Iterator[Figure]:
    packages = ["tensorflow-cpu==2.21.0", "tf-keras==2.21.0", "keras==3.15.1", "tf2onnx==1.17.0"]
    return shares("Keras", exported(options.home, "keras", packages))


def scikit_learn(options: Namespace) -> Iterator[Figure]:
    packages = ["scikit-learn==1.9.1", "skl2onnx==1.20.0", "pandas"]
    return shares("scikit-learn", exported(options.home, "scikit_learn", packages))


def magika(options: Namespace) -> Iterator[Figure]:
    return shares("Magika", published_magika_models(options.home))


if __name__ == "__main__":
    parser = make_parser(__doc__)
    add_home_option(parser)
    sys.exit(run_parts(parser, [pytorch, keras, scikit_learn, magika]))
