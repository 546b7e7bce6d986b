"""How long `pawl --help` takes, and how soon the first step begins beside importing torch and loading the model."""

import argparse
import subprocess
import sys
import tempfile
import time
from statistics import median

import pawl
from benchmarks.workloads import MODEL

_COMMAND = "from pawl.cli.main import main; main()"
# Each process leaves at once, so that shutting down is not counted.
_UNTIL_THE_FIRST_STEP = f"""
import os, sys
def leave(frame, event, _):
    if event == "call" and frame.f_code.co_qualname == "Grpo.next_batch":
        os._exit(0)
def watch_the_loop(*_):
    sys.setprofile(leave if threading.current_thread().name == "pawl-loop" else None)
import threading; threading.setprofile(watch_the_loop)
{_COMMAND}
"""
_LOAD = f"""
import os, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from pawl.model import hardware
device = hardware.choose_device("auto")
AutoTokenizer.from_pretrained("{MODEL}")
AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=hardware.choose_dtype("auto", device), device_map=device)
os._exit(0)
"""


def seconds(code: str, *arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def main(runs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pawl.init("tickets", folder)
        train = _UNTIL_THE_FIRST_STEP, "train", f"{folder}/config.yaml", "run.eval_steps=0"
        rounds = [
            (
                seconds(_COMMAND, "--help"),
                seconds(_LOAD),
                seconds(*train, f"run.name=bare-{run}", "train.audit=false"),
                seconds(*train, f"run.name=audited-{run}"),
            )
            for run in range(1 + runs)
        ]
    usage, load, bare, audited = map(median, zip(*rounds[1:], strict=True))
    print(f"pawl --help: {usage:.2f} s\nImporting torch and loading the model: {load:.2f} s")
    print(f"Until the first step, with train.audit=false: {bare:.2f} s, {bare / load:.2f} times as long")
    print(f"Until the first step, with the audit: {audited:.2f} s, {audited / load:.2f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="the median counts, after one warm-up")
    main(**vars(parser.parse_args()))
