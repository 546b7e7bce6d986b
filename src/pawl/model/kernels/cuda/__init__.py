"""Kernels for NVIDIA cards, in Triton. On a CPU they run under Triton's interpreter, which is how they are tested."""
