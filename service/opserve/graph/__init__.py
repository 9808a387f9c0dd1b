"""Builds, reads and inspects ONNX graphs. Runs in a worker or the user's process, never in the server."""
