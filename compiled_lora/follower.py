"""The process that rank 0 starts for each other rank of tensor parallelism."""

import sys

from .quick_start import importing_the_engine

if __name__ == "__main__":
    with importing_the_engine():
        from .ranks.launch import join_parent
        from .runtime.executor import serve_as_follower
    try:
        serve_as_follower(*join_parent())
    except ValueError:
        sys.exit(1)  # rank 0 has the message
