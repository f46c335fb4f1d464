"""Runs a job's command line under fakepg, or on real gloo with no part of fakepg in it."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

import torch.distributed as dist
import warm

# The frameworks must reach for nothing outside of this machine.
ALONE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
SECONDS = 560
"""A CPU with no AVX-512 takes about half of this for torchtitan's steps in bfloat16."""


def under_fakepg(folder, *words, **environment):
    return warm.cli(*words, cwd=folder, env={**ALONE, **environment}, merged=True, timeout=SECONDS)


def on_gloo(folder, size, *words):
    """The ranks' output. This is what torchrun does, except that its store is on loopback only."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        "CUDA_VISIBLE_DEVICES": "",
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "TORCHELASTIC_RUN_ID": "none",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    with tempfile.TemporaryFile("a+") as output, contextlib.ExitStack() as stack:
        ranks = []
        for rank in map(str, range(size)):
            environment = {**os.environ, **ALONE, **shared, "RANK": rank, "LOCAL_RANK": rank}
            command = [sys.executable, *map(str, words)]
            settings = {"cwd": folder, "env": environment, "stdout": output, "stderr": output}
            ranks.append(stack.enter_context(subprocess.Popen(command, **settings)))
            stack.callback(ranks[-1].kill)
        statuses = [rank.wait(SECONDS) for rank in ranks]
        output.seek(0)
        printed = output.read()
    assert statuses == [0] * size, printed
    return printed
