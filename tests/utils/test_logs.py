import re

from compiled_lora.utils.logs import MAX_WAITING_LINES
from tests.processes import spawn

START = """
import logging, sys
from compiled_lora.utils.logs import log_as_service, logging_to_stderr
logger = logging.getLogger("compiled_lora.test")
"""
STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}"


def test_a_service_stamps_each_line_once_and_no_text_can_forge_one():
    script = rf"""{START}
with logging_to_stderr():
    logger.info("plain")
    import huggingface_hub.utils
    log_as_service(logging.WARNING)
    logger.info("hidden")
    logger.warning("a\n2027-01-01 00:00:00.000 ERROR b\r\x1b[0m\u2028\ud800é")
    logging.getLogger("huggingface_hub.x").error("theirs")
"""
    _, log = spawn("-c", script).communicate(timeout=60)
    assert re.sub(f"(?m)^{STAMP}", "T", log).splitlines() == [
        "plain",
        "T WARNING a",
        r"    2027-01-01 00:00:00.000 ERROR b\r\x1b[0m\u2028\ud800é",
        "T ERROR theirs",
    ]


def test_logging_does_not_wait_for_stderr_and_owns_up_to_what_it_drops():
    count = 2 * MAX_WAITING_LINES
    script = f"""{START}
log_as_service(logging.INFO)
for _ in range({count}):
    logger.info("x" * 100)
print("done", flush=True)
"""
    process = spawn("-c", script)
    assert process.stdout.readline() == "done\n"  # while nobody reads stderr
    _, log = process.communicate(timeout=60)
    dropped = re.findall(r"WARNING ([\d,]+) lines were dropped", log)
    assert dropped
    assert log.count(" INFO x") + sum(int(n.replace(",", "")) for n in dropped) == count


def test_a_process_exits_though_its_log_is_never_read():
    script = f"{START}\nlog_as_service(20)\nfor _ in range(5000): logger.info('x' * 100)"
    with spawn("-c", script) as process:
        assert process.wait(30) == 0
