"""Sends traces of requests to an OpenTelemetry collector, from the server. It needs the extra `otel`."""
