"""Says when the server and its workers may poll without sleeping.

Waking an idle core takes longer than a small model's run, so both stay awake between close requests.
"""

import os

BUSY_POLL_SECONDS = 5e-4


def may_busy_poll(cores: float) -> bool:
    """Other work gets the core first, so polling is free, unless a quota or --threads rations CPU time."""
    return cores >= len(os.sched_getaffinity(0)) > 1
