"""Queues and batches the requests of every transport, in the server, and sends them to workers."""
