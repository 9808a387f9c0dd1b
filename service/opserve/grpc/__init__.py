"""Serves the Open Inference Protocol over gRPC, in the server. It needs the extra `grpc`."""
