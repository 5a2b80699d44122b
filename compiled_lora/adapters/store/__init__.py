"""Holds packed adapters: in the device pool, in host memory and on disk."""
