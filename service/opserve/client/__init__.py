"""The Python client. It runs in the user's process."""

from opserve.client.client import Client

__all__ = ["Client"]
