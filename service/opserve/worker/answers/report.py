"""Runs a model on its checks in a worker, and reports the rows that differ and the worst error."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from opserve.codecs.values import Values
from opserve.errors import BadRequest, OpserveError
from opserve.ipc.messages import Checks, RunChecks
from opserve.worker.answers.cases import Case, read_cases
from opserve.worker.answers.differences import Compared, Incomparable, compare
from opserve.worker.loading import open_session
from opserve.worker.runtime_errors import explain_run_failure
from opserve.worker.session import Session

MOST_DIFFERENCES = 1000


def run_checks(job: RunChecks, scratch: Path) -> dict[str, Any]:
    session, signature = open_session(job.model, scratch)
    tally = _Tally(job.checks)
    try:
        for case in read_cases(job.checks.folder, job.model.interface(signature)):
            answer = _answer(session, case)
            if case.table and not isinstance(answer, str):
                expected, answer = case.table.paired(answer)
                case = case._replace(outputs=expected)
            tally.add(case, answer)
    except BadRequest as error:
        raise BadRequest(error.message, code="invalid_checks") from None
    return tally.to_json()


def _answer(session: Session, case: Case) -> Values | str:
    """The outputs that the case expects, or why there are none."""
    wanted = list(session.output_names if case.table else case.outputs)
    if unknown := [name for name in wanted if name not in session.output_names]:
        return f"The model has no output {unknown[0][:200]!r}; its outputs are {list(session.output_names)}."
    try:
        return session.run(case.inputs(), wanted)
    except OpserveError as error:
        return error.message
    except Exception as error:  # the runtime's errors have no common base
        return explain_run_failure(error).message


class _Tally:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._rows = self._differing = 0
        self._differences: list[dict[str, Any]] = []
        self._worst: dict[str, Any] | None = None
        self._worst_error = -1.0

    def add(self, case: Case, answer: Values | str) -> None:
        rows = _rows_in(case.outputs if isinstance(answer, str) else answer)
        self._rows += rows
        if isinstance(answer, str):
            return self._fail(case, rows, answer)
        compared = {}
        for name, actual in answer.items():
            try:
                compared[name] = compare(case.outputs[name], actual, rows, self._checks)
            except Incomparable as how:
                return self._fail(case, rows, f"Output {name!r} {how}.")
        return self._count(case, rows, compared)

    def to_json(self) -> dict[str, Any]:
        agreement = (self._rows - self._differing) / self._rows
        return {
            "passed": agreement >= self._checks.min_agreement,
            "rows": self._rows,
            "differing": self._differing,
            "agreement": agreement,
            "worst": self._worst,
            "differences": self._differences,
        }

    def _fail(self, case: Case, rows: int, message: str) -> None:
        self._differing += rows
        if len(self._differences) < MOST_DIFFERENCES:
            self._differences.append({"place": case.place, "message": message})

    def _count(self, case: Case, rows: int, outputs: dict[str, Compared]) -> None:
        seen = np.zeros(rows, bool)
        # A changed label says more than the score behind it, so it is what a row is listed with.
        for name, output in sorted(outputs.items(), key=lambda item: item[1].errors is not None):
            if output.errors is not None and output.errors.max(initial=-1) > self._worst_error:
                self._worst_error = float(output.errors.max())
                row, column = divmod(int(output.errors.argmax()), output.errors.shape[1])
                self._worst = _describe(case, name, output, row, column)
            new = np.flatnonzero(output.differs.any(axis=1) & ~seen)
            seen[new] = True
            for row in new[: MOST_DIFFERENCES - len(self._differences)].tolist():
                sizes = np.where(output.differs[row], 1 if output.errors is None else output.errors[row], -1)
                self._differences.append(_describe(case, name, output, row, int(sizes.argmax())))
        self._differing += int(seen.sum())


def _rows_in(outputs: Values) -> int:
    """The length of their first axis. If they do not share one, the whole case is a row."""
    lengths = set(map(_length, outputs.values()))
    return max(lengths.pop(), 1) if len(lengths) == 1 else 1


def _length(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else 1
    is_rows = isinstance(value, list) and not any(isinstance(member, np.ndarray) for member in value)
    return len(value) if is_rows else 1  # the members of a sequence of tensors are no rows


def _describe(case: Case, name: str, output: Compared, row: int, column: int) -> dict[str, Any]:
    values = {"expected": output.expected, "actual": output.actual, "error": output.errors}
    shown = {key: _plain(array.item(row, column)) for key, array in values.items() if array is not None}
    return {"place": case.place, "row": row, "output": name, **shown}


def _plain(value: Any) -> Any:
    """As a reply can hold it."""
    if isinstance(value, float | int) and not abs(value) < (math.inf if isinstance(value, float) else 2**63):
        return str(value)
    return value[:200].encode(errors="replace").decode() if isinstance(value, str) else value
