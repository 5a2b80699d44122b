"""Takes requests in and gives outputs back: the core that steps, and the loop that drives it."""
