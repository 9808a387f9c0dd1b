"""Compiling and running OpenCL kernels. pyopencl is imported when the first one is compiled."""
