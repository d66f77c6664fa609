"""Run the command in the arguments repeatedly, killing it at random moments, and finally let it finish.

Each attempt is a fork, to avoid repeating the imports. The output is JSON, with the exit status and the number of
checkpoints after each interruption.
"""

import json
import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from taskgraph.cli.main import main
from taskgraph.training import checkpoint

INTERRUPTION_COUNT = 4
SIGNALS = (os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGKILL)

checkpoint.SAVE_SECONDS = 0.02
run_directory = Path(sys.argv[-1])
rng = random.Random(0)
stops = []


def list_checkpoints():
    with suppress(OSError):
        return {(path, path.stat().st_mtime_ns) for path in run_directory.glob("unfinished/**/*.safetensors")}
    return set()


while True:
    earlier_checkpoints = list_checkpoints()
    child_pid = os.fork()
    if not child_pid:
        os.setsid()
        os.dup2(2, 1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        main()
    # The delay starts at the first new checkpoint, so that a slow machine gets as far as a fast one.
    exited_pid, wait_status = os.waitpid(child_pid, 0) if len(stops) == INTERRUPTION_COUNT else (0, 0)
    while not exited_pid and list_checkpoints() <= earlier_checkpoints:
        time.sleep(0.005)
        exited_pid, wait_status = os.waitpid(child_pid, os.WNOHANG)
    if exited_pid:
        break
    time.sleep(rng.uniform(0, 0.1))
    send_signal, signal_number = SIGNALS[len(stops) % len(SIGNALS)]
    send_signal(child_pid, signal_number)
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    time.sleep(0.3)  # less than a real command takes to start; orphaned workers exit within it
    stops.append({"status": status, "checkpoints": len(list_checkpoints())})
print(json.dumps({"stops": stops, "status": os.waitstatus_to_exitcode(wait_status)}))
