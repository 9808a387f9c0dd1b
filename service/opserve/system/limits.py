"""Defines the fixed limits that both the server and its workers enforce."""

MAX_SPEC_BYTES = 256 << 20
