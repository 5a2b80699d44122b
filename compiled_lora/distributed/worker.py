"""The process that rank 0 starts for each other rank of tensor parallelism."""

import sys

from ..errors import UserError
from ..utils.imports import fast_imports

if __name__ == "__main__":
    with fast_imports():
        from .executor import run_worker
        from .launch import join_parent
    try:
        run_worker(*join_parent())
    except UserError:
        sys.exit(1)  # rank 0 has the message
