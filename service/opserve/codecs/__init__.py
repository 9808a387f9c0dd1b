"""Converts tensors to and from the bytes of requests and replies.

The server does this for every request. The client and the workers use parts of it too.
"""
