import json
import subprocess
import sys

PROGRAM = """
import logging
from gpufence.observability import configure_logging

configure_logging()
for cause in ("unable to perform operation on <TCPTransport closed=True>; the handler is closed", "bad record"):
    logging.getLogger("asyncio").error("Fatal error on SSL protocol", exc_info=RuntimeError(cause))
"""


def test_a_caller_that_hung_up_is_no_error_but_other_tls_faults_are():
    lines = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert [json.loads(line)["exception"] for line in lines.splitlines()] == ["RuntimeError: bad record"]
