"""Holds the requests that run together, and merges their inputs, in the server."""

import numpy as np

from opserve.codecs.values import Values
from opserve.inference.request import Request, Run
from opserve.ipc.merging import Join, Place, Verdict, merge


class Batch:
    def __init__(self, requests: list[Request], verdict: Verdict, now: float) -> None:
        self.requests = requests
        self.verdict = verdict
        self.stopped: float | None = None  # when its run was told to stop
        self.left_backlog = False  # others were left waiting, or could not have joined it
        self.full_at = 0.0  # the measured batch size, if that is what kept it from being larger
        first = requests[0]
        rows = size = length = 0
        self.outputs = first.outputs
        self.wants_profile = False
        for request in requests:
            rows += request.rows
            size += request.size
            if request.length > length:
                length = request.length
            if request.wants_profile:
                self.wants_profile = True
            if request.outputs != self.outputs:
                self.outputs = tuple(dict.fromkeys(self.outputs + request.outputs))
        self.size, self.length = size, length
        self.run = Run(now, rows)
        # Whether the answer rests on the verdict.
        self.is_merged = len(requests) > 1 or first.whole is not None

    def inputs(self, join: Join = np.concatenate) -> Values:
        if len(self.requests) == 1:
            return self.requests[0].inputs
        return merge(self.verdict, [request.inputs for request in self.requests], self.length, join)

    def sample_places(self, turn: int) -> list[Place]:
        """The rows that a live check would run alone: some from each end, since mixing may go one way."""
        members, rows = self.requests, self.run.rows
        if not self.is_merged:
            return []
        if len(members) == 1:  # a part of a split request, whose answer also rests on the verdict
            half = (rows + 1) // 2
            return [(0, half, self.length), (half, rows, self.length)]
        depth = turn % min(len(members) // 2, 4)
        early, late = members[depth], members[-1 - depth]
        start = sum(request.rows for request in members[:depth])
        stop = rows - sum(request.rows for request in members[len(members) - depth :])
        return [(start, start + early.rows, early.length), (stop - late.rows, stop, late.length)]
