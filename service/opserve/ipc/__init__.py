"""Defines what the server and its workers share: messages, memory, and how rows are merged."""
