"""Chooses in a worker how many runs its model may have at once, and how many threads help them."""

import math

from opserve.ipc.messages import MOST_FIXED_INSTANCES, LoadModel

_LIGHT_RUN_SECONDS = 2e-3  # below this, runs side by side gain more than helper threads do
_TINY_RUN_SECONDS = 1e-4  # below this, waking a helper thread costs more than it saves
_MOST_THREADS_A_RUN = 8  # beyond which one run rarely gets faster


def plan_threads(job: LoadModel, run_seconds: float = math.inf) -> tuple[int, int]:
    """Runs at once, and the size of the pool that they share. Each run's own thread is one of its threads."""
    if job.is_elastic:
        return job.most_instances, 1 if run_seconds < _TINY_RUN_SECONDS else job.cores
    return share_cores(job.cores, job.instances, job.threads, run_seconds)


def share_cores(
    cores: int, instances: int | None, threads: int | None, run_seconds: float = math.inf
) -> tuple[int, int]:
    """A fixed division, which completes the settings that are given."""
    light = run_seconds < _LIGHT_RUN_SECONDS
    if instances is None:
        each = threads or (1 if light else _MOST_THREADS_A_RUN)
        instances = 1 if run_seconds < _TINY_RUN_SECONDS else max(1, min(cores // each, MOST_FIXED_INSTANCES))
        threads = threads or (1 if light else None)
    helpers = cores - instances if threads is None else min(instances * (threads - 1), cores - instances)
    return instances, 1 + max(0, helpers)
