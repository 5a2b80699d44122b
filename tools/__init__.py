"""Benchmarks, the kernel tuner, and the script that trained the example adapters."""
