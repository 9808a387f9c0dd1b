"""Compiles and runs OpenCL kernels, in a worker. pyopencl is imported when the first one is compiled."""
