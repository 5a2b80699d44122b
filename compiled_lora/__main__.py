"""Makes `python -m compiled_lora` the same as the `compiled-lora` command."""

from .cli import main

main()
