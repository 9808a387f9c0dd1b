"""How a workload's calls become requests for each kind of server."""

import functools
from collections.abc import Callable
from dataclasses import replace

from harness.models import Feed
from harness.requests import Request, Traffic, inference, nested_lists
from racing.workloads import Workload

Route = Callable[[Workload, str, Feed], Request]


def protocol_route(workload: Workload, model: str, feed: Feed) -> Request:
    return inference(model, feed, binary=workload.binary)


def opserve_route(workload: Workload, model: str, feed: Feed) -> Request:
    return nested_lists(model, feed) if workload.nested_lists else protocol_route(workload, model, feed)


def mosec_route(_: Workload, model: str, feed: Feed) -> Request:
    """A mosec worker does not see the path, so the body names the model."""
    return replace(inference(model, feed, model_name=model), path="/inference")


@functools.lru_cache(maxsize=3)  # one workload's, on every route
def traffic(workload: Workload, route: Route) -> Traffic:
    return Traffic(route(workload, model, feed) for model, feed in workload.calls(workload.different))
