"""Decides what each step runs, as an immutable plan. Nothing here imports torch."""
