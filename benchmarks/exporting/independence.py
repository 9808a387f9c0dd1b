"""Finds by experiment, in bare ONNX Runtime, whether a model's rows are independent."""

from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from harness.models import Feed

from support.models import bare_session  # isort: skip

_SPOILERS = (1000, np.nan, np.inf, -np.inf)


def requests_for(file: Path) -> list[Feed]:
    with np.load(file.with_suffix(".npz")) as saved:
        columns = {
            name: rows.astype(object) if rows.dtype.kind == "U" else rows for name, rows in saved.items()
        }
    cuts = (slice(0, 1), slice(1, 2), slice(2, 5), slice(5, 6), slice(6, 8))
    return [{name: rows[cut] for name, rows in columns.items()} for cut in cuts]


def rows_are_independent(file: Path) -> bool:
    """Requests must get their solo answers when merged, also beside a row of huge or non-finite numbers."""
    session, (first, second, *others) = bare_session(str(file)), requests_for(file)
    batches = [[first, second, *others]]
    for factor in _SPOILERS:
        with np.errstate(invalid="ignore"):
            spoilt = {name: x * factor if x.dtype.kind == "f" else x for name, x in second.items()}
        try:
            session.run(None, spoilt)
        except Exception:
            continue  # the model refuses such a row, so it would have no neighbours
        batches.append([first, spoilt, *others])
    return all(_second_disturbs_nobody(session, requests) for requests in batches)


def _second_disturbs_nobody(session: InferenceSession, requests: list[Feed]) -> bool:
    try:
        merged = session.run(
            None, {name: np.concatenate([r[name] for r in requests]) for name in requests[0]}
        )
    except Exception:
        return False
    stops = np.cumsum([len(next(iter(request.values()))) for request in requests])
    return all(
        _same(own, whole[start:stop])
        for request, start, stop in zip(requests, [0, *stops], stops, strict=False)
        if request is not requests[1]
        for own, whole in zip(session.run(None, request), merged, strict=True)
    )


def _same(*answers: np.ndarray | list[dict]) -> bool:
    alone, merged = (np.array([[*row.values()] for row in a]) if isinstance(a, list) else a for a in answers)
    if alone.shape != merged.shape or alone.dtype.kind != "f":
        return np.array_equal(alone, merged)
    return np.allclose(alone, merged, 0, 1e-4 * np.abs(alone).max())
