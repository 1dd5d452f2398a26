"""Each test starts a process for each rank. A rank that is left waiting times out."""

import os
import subprocess
import sys
import time

import pytest
import torch
from support import ROOT
from support.cuda_double import device as typed_device


def run_ranks(folder, count, *arguments, only_on_the_last=None):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, ROOT / "tests/distributed/rank.py", str(rank), str(count), folder, *arguments],
                stdout=log,
                stderr=log,
                env=environment
                | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
                | ((rank == count - 1 and only_on_the_last) or {}),
            )
            for rank in range(count)
        ]
        deadline = time.monotonic() + 600
        while (
            None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses) and time.monotonic() < deadline
        ):
            time.sleep(0.2)
        for rank in ranks:
            rank.kill(), rank.wait()
    text = (folder / "log").read_text()
    assert statuses == [0] * count and "passed" in text, text


def test_blocks_and_graphs_on_ddp_and_fsdp2(tmp_path):
    run_ranks(tmp_path, 2, "blocks")


def test_once_per_shape_on_four_ranks(tmp_path):
    run_ranks(tmp_path, 4, "sharded_steps")


def test_owners_on_four_ranks(tmp_path):
    run_ranks(tmp_path, 4, "owned_matrices")


def test_a_rank_whose_build_fails(tmp_path):
    broken = {"CXX": "false", "FOREACH_BACKEND_CACHE_DIR": str(tmp_path / "cache")}
    run_ranks(tmp_path, 2, "without_a_runtime", only_on_the_last=broken)


@pytest.mark.cuda
@pytest.mark.skipif(typed_device.IS_ON or not torch.cuda.is_available(), reason="no GPU")
def test_nccl(tmp_path):
    run_ranks(tmp_path, min(torch.cuda.device_count(), 4), "on_gpus")
