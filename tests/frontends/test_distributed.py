import os
import subprocess
import sys

from support import ROOT


def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    worker = ROOT / "tests/distributed_worker.py"
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}, "text": True}
    commands = [[sys.executable, worker, str(rank), tmp_path / "meeting"] for rank in range(2)]
    with (tmp_path / "log").open("w") as log:
        ranks = [subprocess.Popen(command, stdout=log, stderr=log, **options) for command in commands]
        try:
            statuses = [rank.wait(timeout=600) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    assert statuses == [0, 0], (tmp_path / "log").read_text()
