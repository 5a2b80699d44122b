"""Tensor parallelism: what the ranks divide, and how they start, talk and fail."""
