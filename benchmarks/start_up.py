"""Time `kprobe run` up to its first scored item, beside a script that only loads the model.

python benchmarks/start_up.py [MODEL]

The model must be at hand, and KPROBE_DATA must name the data.
The two take turns, each in a new process.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

BARE = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1])
AutoModelForCausalLM.from_pretrained(sys.argv[1])
print("model loaded", file=sys.stderr)
"""
TURNS = 5


def seconds_until(sign, command):
    """Start a command with an empty cache, and stop it once its log matches `sign`."""
    with TemporaryDirectory() as cache:
        started, log = time.perf_counter(), b""
        environment = os.environ | {"KPROBE_CACHE": cache}
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
            while not re.search(sign, log):
                if not (more := process.stderr.read1()):
                    raise SystemExit(f"{command[0]} ended early:\n{log.decode()}")
                log += more
            seconds = time.perf_counter() - started
            process.kill()
    return seconds


def main(model):
    bare, ours = [], []
    for _ in range(TURNS):
        bare.append(seconds_until(rb"model loaded", [sys.executable, "-c", BARE, model]))
        # The progress bar first shows the time that is left when an item has been scored.
        ours.append(seconds_until(rb"\d left", ["kprobe", "run", model]))
    bare, ours = median(bare), median(ours)
    print(f"Bare script {bare:.1f} s, kprobe run {ours:.1f} s: {ours / bare:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    main(parser.parse_args().model)
