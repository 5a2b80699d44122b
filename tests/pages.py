"""Follows a page of the manual as a reader would, block by block.

| A block | Is |
|---|---|
| After a paragraph that says "Save this as `NAME`" | Written to that file |
| `sh` | Run by bash, and must succeed |
| `sh`, with `compiled-lora serve` | Left running on a free port, until the next server or the end |
| `python` | Executed here, in one namespace for the page |
| `text` | Lines that the block before must have printed, in order. `...` stands for anything |
| After a comment `<!-- not run: REASON -->` | Passed over |
"""

import contextlib
import io
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
GUIDES = [ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
ADDRESS = "127.0.0.1:8000"
TIMEOUT_SECONDS = 600


class Block(NamedTuple):
    language: str
    code: str
    file_name: str | None
    why_not_run: str | None


def blocks(text):
    found = []
    for prose, language, code in re.findall(r"(?ms)(.*?)^```(\w*)\n(.*?)^```$", text):
        lead = prose.strip().rpartition("\n\n")[2]
        file_name = re.search(r"Save\s+this\s+as\s+`(\S+)`", lead)
        reason = re.search(r"<!-- not run: (.+) -->$", lead)
        found.append(Block(language, code, file_name and file_name[1], reason and reason[1]))
    return found


def check_printed(shown, printed):
    lines = iter(printed.splitlines())
    for wanted in filter(None, map(str.strip, shown.splitlines())):
        pattern = ".*".join(map(re.escape, wanted.split("...")))
        is_there = any(re.fullmatch(pattern, line.strip()) for line in lines)
        assert is_there, f"the page shows {wanted!r}, but this was printed:\n{printed}"


class Reader:
    """Works in `folder`. Each key of `substitutes` is replaced wherever the page has it."""

    def __init__(self, folder, substitutes=None):
        self.folder = folder
        self.names = {"__name__": "__main__"}
        self.server_logs = []
        self._server = None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self._substitutes = {ADDRESS: f"127.0.0.1:{self._port}", **(substitutes or {})}

    def follow(self, text):
        for old, new in self._substitutes.items():
            text = text.replace(old, new)
        printed = ""
        try:
            for block in blocks(text):
                if block.why_not_run:
                    printed = ""
                elif block.language == "text":
                    check_printed(block.code, printed)
                else:
                    printed = self._run(block)
        finally:
            status = self._stop_server()
        assert status == 0, self.server_logs[-1].read_text()
        return self

    def _run(self, block):
        """What it printed."""
        if block.file_name:
            (self.folder / block.file_name).write_text(block.code)
            return ""
        if block.language == "python":
            with contextlib.chdir(self.folder), contextlib.redirect_stdout(io.StringIO()) as output:
                exec(block.code, self.names)
            return output.getvalue()
        assert block.language == "sh", f"nothing runs a block of {block.language!r}"
        if "compiled-lora serve" in block.code:
            return self._start_server(block.code)
        process = self._bash(block.code, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
        assert process.returncode == 0, block.code + output + errors
        return f"{output}\n{errors}"

    def _bash(self, code, **streams):
        """With this environment's programs, and this checkout's package."""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
        command = ["bash", "-e", "-o", "pipefail", "-c", code]
        return subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **streams)

    def _start_server(self, code):
        """The server must be the block's last command. It takes the shell's place."""
        assert self._stop_server() == 0, self.server_logs[-1].read_text()
        code = code.replace("compiled-lora serve", "exec compiled-lora serve").rstrip()
        log = self.folder / f"server-{len(self.server_logs)}.log"
        self.server_logs.append(log)
        with log.open("w") as file:
            self._server = self._bash(f"{code} --port {self._port}", stdout=file, stderr=file)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while "listening on" not in (printed := log.read_text()):
            assert self._server.poll() is None, printed
            assert time.monotonic() < deadline, printed
            time.sleep(0.1)
        return printed

    def _stop_server(self):
        """Its exit status, or 0 if none was running."""
        server, self._server = self._server, None
        if server is None:
            return 0
        server.terminate()
        try:
            return server.wait(60)
        finally:
            server.kill()
