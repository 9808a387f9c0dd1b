"""Reads the examples for an optimisation, and divides them between choosing and judging. Runs in a worker."""

import hashlib
import json
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opserve.codecs._compiled import write_json
from opserve.codecs.codec import PLAIN
from opserve.codecs.values import Values
from opserve.errors import BadRequest, OpserveError, Problem
from opserve.ipc.merging import cut_inputs, merge_key
from opserve.ipc.messages import Optimize
from opserve.worker.optimizing.candidates import Candidate
from opserve.worker.probes.solos import Solo, successes
from opserve.worker.runtime_errors import explain_run_failure
from opserve.worker.validation.categories import read_categories
from opserve.worker.validation.samples import Sampler, Unsuitable

_MOST_CHOOSING, _MOST_JUDGING = 512, 2048  # rows
_MADE_UP_ROWS, _MADE_UP_LENGTH = 16, 32


class Examples(NamedTuple):
    """Single rows, where the model keeps rows apart, each with the original's answer."""

    source: str
    choosing: list[Solo]
    judging: list[Solo]


def read_examples(job: Optimize, original: Candidate) -> Examples:
    if job.examples:
        source, solos = (
            "request",
            _answered(job, original, job.examples.read_bytes().splitlines(), "Example {}"),
        )
    elif job.model.example:
        source, solos = "setting", _answered(job, original, [job.model.example], "The example setting")
    else:
        source, solos = "made up", _made_up(original)
    if len(solos) > 1:
        half = min(len(solos) // 2, _MOST_CHOOSING)
        return Examples(source, solos[:half], solos[half:])
    if job.precision == "int8":
        raise BadRequest(
            "INT8 needs at least 2 different examples, since those that choose its scales may not judge it; "
            'give 100 or more real inputs in "examples", or with --examples FILE.',
            code="examples_needed",
        )
    return Examples(source, solos, solos)


def _answered(job: Optimize, original: Candidate, bodies: list[bytes], label: str) -> list[Solo]:
    """Shuffled, since a file is often sorted. A row that is given twice could end up judging itself."""
    interface = job.model.interface(original.signature)
    distinct: dict[bytes, tuple[int, Values]] = {}
    for index, body in enumerate(bodies):
        try:
            for row in _rows(original, PLAIN.decode(interface.compiled, _inputs_only(body), None, None)[0]):
                distinct.setdefault(_digest(row), (index, row))
        except OpserveError as error:
            raise _unfit(label, index, error) from None
    chosen = list(distinct.values())
    random.Random(0).shuffle(chosen)

    def answer(entry: tuple[int, Values]) -> Solo:
        index, row = entry
        try:
            return Solo(row, original.session.run(row))
        except OpserveError as error:
            raise _unfit(label, index, error) from None
        except Exception as error:  # the runtime's errors have no common base
            raise _unfit(label, index, explain_run_failure(error)) from None

    return original.workspace.map(answer, chosen[: _MOST_CHOOSING + _MOST_JUDGING])


def _inputs_only(body: bytes) -> bytes:
    """Every output is compared, whichever an example asks for."""
    parsed = json.loads(body) if b'"outputs"' in body else None
    return json.dumps(parsed | {"outputs": []}).encode() if isinstance(parsed, dict) else body


def _rows(original: Candidate, inputs: Values) -> Iterator[Values]:
    key, rows, _ = merge_key(original.graph_verdict, inputs)
    if key is None or not original.graph_verdict.enabled:
        return iter([inputs])
    return (cut_inputs(original.graph_verdict, inputs, row, row + 1, 0) for row in range(rows))


def _digest(inputs: Values) -> bytes:
    digest = hashlib.sha256()
    for name, value in sorted(inputs.items()):
        is_numbers = isinstance(value, np.ndarray) and not value.dtype.hasobject
        digest.update(repr((name, getattr(value, "shape", None))).encode())
        digest.update(value.tobytes() if is_numbers else write_json(value))
    return digest.digest()


def _unfit(label: str, index: int, error: OpserveError | Problem) -> BadRequest:
    message = f"{label.format(index)} does not fit the model. {error.message}"
    problem = Problem("error", "invalid_examples", message, path=f"/examples/{index}")
    return BadRequest(message, code="invalid_examples", problems=[problem])


def _made_up(original: Candidate) -> list[Solo]:
    categories = read_categories(original.model.graph, original.signature)
    sampler = Sampler(original.signature, original.graph_verdict.batched_inputs, categories)
    for length in (_MADE_UP_LENGTH, None):
        sizes = {"length": length} if length else {}
        requests = (sampler.make_up(1, (1, 100)[row % 2], **sizes) for row in range(_MADE_UP_ROWS))
        try:
            if solos := list(successes(original.session, requests)):
                return solos
        except Unsuitable:
            break
    message = 'The model takes no made-up input; give real inputs in "examples", or with --examples FILE.'
    raise BadRequest(message, code="examples_needed")
