"""Fetches one made-up entry, under a fault: `python -m ... ROOT FAULT`. Prints what it did."""

import logging
import os
import resource
import signal
import sys
import time

from compiled_lora.compiler.cache import Cache

INGREDIENTS = {"dtype": "float32", "torch": "1"}
FILES = {"plan.json": b"{}", "pieces/body0": bytes(range(256)) * 400}


def die_at_file_operation(countdown):
    def hook(event, _):
        nonlocal countdown
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            countdown -= 1
            if countdown == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def main(root, fault):
    def build():
        print("built")
        time.sleep(1.5 if fault == "slow" else 0)
        return FILES

    logging.basicConfig(stream=sys.stdout)
    if fault == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    elif fault == "unprivileged" and os.geteuid() == 0:  # permissions do not bind root
        os.seteuid(65534)
    elif fault.isdigit():
        die_at_file_operation(int(fault))
    assert Cache(root).fetch(INGREDIENTS, build, dict) == FILES


if __name__ == "__main__":
    main(*sys.argv[1:])
