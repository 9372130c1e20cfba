"""Stages as real processes, into which a test can plant a fault."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from safetensors.torch import load_file

COIN = {"data": {"train": "builtin:coin-flip", "seq_len": 256, "rows": list(range(24))}}

# The start already meets this target. With `steps: 0`, nothing would go through training at all.
NO_STEP = {"train.stop_at": 1e9}

# Runs `fault` in each process that starts, just after the training loop's module is imported.
SITE = """
import os, signal, sys, time
from importlib.machinery import SourceFileLoader

def stage():
    import psutil
    return psutil.Process().parent().ppid()  # A worker's parent is torchrun.

def exec_module(self, module, original=SourceFileLoader.exec_module):
    original(self, module)
    if module.__name__ == "bitfold.train.loop":
        exec({fault!r}, globals() | {{"loop": module}})

SourceFileLoader.exec_module = exec_module
"""


class Killed(BaseException):
    pass


def flip(path):
    """One bit, in the middle of the data."""
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)


def at_step(step, action):
    return f"""
        def dying(self, history, *args, original=loop.Loop._step):
            if history.step + 1 == {step}:
                {action}
            original(self, history, *args)
        loop.Loop._step = dying
    """


def planted(folder, fault=""):
    site = Path(folder) / ".site"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(SITE.format(fault=textwrap.dedent(fault)))
    paths = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}


def start_train(project, fault=""):
    return subprocess.Popen(
        [sys.executable, "-c", "from bitfold.pipeline import main; main('train')"],
        cwd=project.folder,
        env=os.environ | planted(project.folder, fault),
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The status and the messages. It returns only once every child has closed the pipe."""
    try:
        messages = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    return process.returncode, messages


def trained(project, changes=None):
    return load_file(project.run(changes, "train").artifact("train/tensors.safetensors"))


def curve(project, name):
    lines = (project.folder / f"metrics/{name}_loss.csv").read_text().split()[1:]
    return {int(step): float(loss) for step, loss in (line.split(",") for line in lines)}
