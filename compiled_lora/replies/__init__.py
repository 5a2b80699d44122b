"""Reasoning and tool calls: how each family writes them, how to parse them, and their grammar."""
