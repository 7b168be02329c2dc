"""Two torchrun nodes on loopback, each with a launcher, a process and a folder of its own."""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
from helpers import ROOT


def launch(node_rank, port, folder):
    meeting = "--nnodes=2", f"--node-rank={node_rank}", "--master-addr=127.0.0.1", f"--master-port={port}"
    script = ROOT / "tests" / "training" / "node_ranks.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", *meeting, script]
    settings = os.environ | {"HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with (folder / "log").open("w") as log:
        return subprocess.Popen(command, cwd=folder, env=settings, stdout=log, stderr=subprocess.STDOUT)


def wait_for_end_or_failure(launchers, timeout=400):
    """When one node fails, the other may wait for it for hours."""
    deadline = time.monotonic() + timeout
    while True:
        codes = [launcher.poll() for launcher in launchers]
        if any(codes) or None not in codes or time.monotonic() > deadline:
            return codes
        time.sleep(0.2)


@pytest.mark.slow
def test_generating_with_shared_out_experts_and_resuming_trainers_fsdp(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)  # The ranks import `helpers`.
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    hosts = [tmp_path / f"host-{rank}" for rank in range(2)]
    for host in hosts:
        shutil.copytree(checkpoint(num_hidden_layers=4), host / "k3")
    launchers = [launch(rank, port, host) for rank, host in enumerate(hosts)]
    try:
        codes = wait_for_end_or_failure(launchers)
    finally:
        for launcher in launchers:
            launcher.terminate()
    logs = [(host / "log").read_text() for host in hosts]
    assert codes == [0, 0], "\n".join(log[-6000:] for log in logs)
    assert all("passed" in log for log in logs)
