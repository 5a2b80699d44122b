"""The processes of tensor parallelism: how they start, talk and fail."""
