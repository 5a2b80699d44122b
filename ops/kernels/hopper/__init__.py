"""Kernels for Hopper alone, in Gluon, which lets some warps load while others multiply.

Each stands in for a portable kernel, and keeps its contract. Triton's interpreter cannot run them.
"""
