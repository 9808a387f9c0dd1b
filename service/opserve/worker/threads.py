"""How a model spends its cores: on several runs at once, or on several threads for each."""

import math

LIGHT_RUN_SECONDS = 2e-3  # below this, waking helper threads costs about what they save
_TINY_RUN_SECONDS = 1e-4  # below this, the server is the bottleneck and larger batches are what helps
_MOST_THREADS_A_RUN = 8  # beyond which one run rarely gets faster
_MOST_CHOSEN_INSTANCES = 8


def most_instances(cores: int, instances: int | None) -> int:
    return instances or min(cores, _MOST_CHOSEN_INSTANCES)


def share_cores(
    cores: int, instances: int | None, threads: int | None, run_seconds: float = math.inf
) -> tuple[int, int]:
    """Runs at once, and the size of the pool that they share. Each run's own thread is one of its threads."""
    light = run_seconds < LIGHT_RUN_SECONDS
    if instances is None:
        each = threads or (1 if light else _MOST_THREADS_A_RUN)
        instances = 1 if run_seconds < _TINY_RUN_SECONDS else max(1, most_instances(cores // each, None))
        threads = threads or (1 if light else None)
    helpers = cores - instances if threads is None else min(instances * (threads - 1), cores - instances)
    return instances, 1 + max(0, helpers)
