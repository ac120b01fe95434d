"""Times functions and commands, and describes the machine, for all the benchmarks."""

import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

HEADGAUGE = ("-m", "headgauge")  # What follows `python` to run the command.


def timed(function, *args, **kwargs):
    """Calls `function`, and returns the seconds that it took and its result."""
    started_at = time.perf_counter()
    result = function(*args, **kwargs)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started_at, result


def least_seconds(n_runs, function, *args, **kwargs):
    """Returns the time of the fastest of several calls, which is the least disturbed one."""
    return min(timed(function, *args, **kwargs)[0] for _ in range(n_runs))


def conditions():
    """Names the processor, the number of threads and the versions of the libraries."""
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{_processor()}, {torch.get_num_threads()} threads, {versions}"


def _processor():
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(": ")[2]
    return platform.machine()


def start_command(*arguments, out, program=HEADGAUGE):
    """Starts a quiet headgauge command in a process of its own, and returns that process."""
    words = [*program, *arguments, "--out", out, "--quiet"]
    return subprocess.Popen([sys.executable, *map(str, words)])


def measure_command(*arguments, out, program=HEADGAUGE):
    """Runs a command, and returns its seconds, its peak memory in GB and its `results.json`."""
    started_at = time.perf_counter()
    process = start_command(*arguments, out=out, program=program)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started_at
    if status:
        raise SystemExit(f"headgauge {arguments[0]} failed.")
    gigabytes = usage.ru_maxrss * 1024 / 1e9  # Linux counts it in KiB.
    return seconds, gigabytes, json.loads(Path(out, "results.json").read_text())
