"""Decides what each step runs. Plain Python: nothing here imports torch."""
