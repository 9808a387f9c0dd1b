"""An ONNX inference server, its client and its graph builder."""
