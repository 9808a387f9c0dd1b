"""Says when the server and its workers may poll without sleeping.

Waking an idle core takes longer than a small model's run, so both stay awake between close requests.
"""

from opserve.system.libc import allowed_cpus

BUSY_POLL_SECONDS = 5e-4


def may_busy_poll(cores: float) -> bool:
    """Polling gives way to other work, so it costs nothing unless a quota or --threads limits CPU time."""
    return cores >= allowed_cpus() > 1
