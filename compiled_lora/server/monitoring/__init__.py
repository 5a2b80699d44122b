"""Shows what a server does: its metrics, and its logs."""
