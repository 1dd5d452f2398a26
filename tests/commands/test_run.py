"""`python -m foreach_backend run` runs a script as Python would."""

import os
import re
import subprocess
import sys
import venv

from support import ROOT

SCRIPT = """
import atexit, pickle, sys, torch
import neighbour

class Own(torch.optim.SGD):
    pass

def train(make):
    torch.manual_seed(0)
    ps = [torch.randn(4, 3) for _ in range(12)]
    optimizer = make(ps)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for _ in range(5):
        for p in optimizer.param_groups[0]["params"]:
            p.grad = torch.ones_like(p)
        optimizer.step(), scheduler.step()
    return optimizer.param_groups[0]["params"][-1].tolist()

atexit.register(lambda: print(sys.modules["__main__"].Own))
print(__name__, __file__, sys.argv, neighbour.__name__)
print(train(lambda ps: torch.optim.SGD(ps, lr=0.5)), train(lambda ps: pickle.loads(pickle.dumps(Own(ps, lr=0.5)))))
raise KeyError("the end")
"""


def test_a_script_with_two_optimizers_that_fails_at_its_end(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (script := tmp_path / "my training; $(x).py").write_text(SCRIPT)
    start = lambda *before: subprocess.run(
        [sys.executable, *before, script, "--compare", "--", "a b", "-h"], capture_output=True, text=True
    )
    plain, fused = start(), start("-m", "foreach_backend", "run", "--independent", "--compare")
    assert (fused.returncode, fused.stdout) == (1, plain.stdout) and plain.stderr in fused.stderr, fused.stderr
    for name in ("SGD", "Own"):
        assert f"foreach_backend: {name} on 12 tensors: 5 steps" in fused.stderr
    assert fused.stderr.count("step 4: launches 1, fused ops 12") == 2 and fused.stderr.count(" yes ") == 4, (
        fused.stderr
    )


TRAIN = """
import os, sys, time, torch

def train(make=lambda ps: torch.optim.SGD(ps, lr=0.5), step=lambda optimizer: optimizer.step(), pause=0.0):
    optimizer = make(ps := [torch.ones(4, 3) for _ in range(12)])
    for _ in range(6):
        for p in ps:
            p.grad = torch.ones_like(p)
        time.sleep(pause)
        step(optimizer)
    print(ps[0].sum().item(), flush=True)
"""


def summary(folder, *words, options=(), flags=(), **variables):
    """Checks that the program prints what it does under Python, and gives what `run` has added."""
    environment = {name: x for name, x in os.environ.items() if name != "OMP_NUM_THREADS"} | variables
    plain, fused = (
        subprocess.run(
            [sys.executable, *options, *before, *words], cwd=folder, env=environment, capture_output=True, text=True
        )
        for before in ((), ("-m", "foreach_backend", "run", *flags))
    )
    assert (plain.returncode, fused.returncode, fused.stdout) == (0, 0, plain.stdout), fused.stderr
    return fused.stderr


def test_a_module_under_the_real_python(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWN = 'mine'")
    (tmp_path / "job/loop.py").write_text(TRAIN)
    (tmp_path / "job/main.py").write_text("""
import os, sys, sitecustomize
print("torch" in sys.modules, sitecustomize.OWN, sys.path, sys.flags, sys.warnoptions, __spec__.name, sys.argv[1:])
os.environ["OMP_NUM_THREADS"] = "1"
import foreach_backend
from .loop import torch, train
train(pause=0.2), print(torch.get_num_threads())
""")
    path = os.pathsep.join([str(tmp_path / "site"), *os.environ.get("PYTHONPATH", "").split()])
    text = summary(tmp_path, "-m", "job.main", "-m", "x", options=("-W", "ignore", "-Bu"), PYTHONPATH=path)
    assert "SGD on 12 tensors: 6 steps" in text and float(re.search(r"([\d.]+)% of an iteration", text)[1]) < 20


def test_children(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "train.py").write_text(f"""{TRAIN}
import multiprocessing, subprocess

class Sample:
    pass

if __name__ == "__main__":
    for python in (sys.executable, "other/bin/python"):
        idle = subprocess.run([python, "-c", "import sys; print('torch' in sys.modules)"], capture_output=True)
        print(idle.stdout, idle.stderr)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(type(pool.apply(Sample)).__name__)
    for way in ("spawn", "fork"):
        child = multiprocessing.get_context(way).Process(target=train)
        child.start(), child.join()
""")
    text = summary(tmp_path, "train.py")
    assert (text.count("step 4: launches 1,"), text.count("no optimizer has stepped in this process")) == (2, 1), text


def test_ranks_that_the_script_starts(tmp_path):
    (tmp_path / "train.py").write_text("""
import os, subprocess, sys, tempfile, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

rank, meeting = (1, sys.argv[1]) if sys.argv[1:] else (0, tempfile.mktemp(dir="."))
other = rank or subprocess.Popen([sys.executable, __file__, meeting])
dist.init_process_group("gloo", init_method=f"file://{os.path.abspath(meeting)}", rank=rank, world_size=2)
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(6))), mesh=mesh)
optimizer = torch.optim.Muon(model.parameters(), ns_steps=1)
for _ in range(4):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
dist.barrier(), dist.destroy_process_group()
sys.exit(0 if rank else other.wait())
""")
    text = summary(tmp_path, "train.py", flags=("--independent", "--compare"), GLOO_SOCKET_IFNAME="lo")
    assert text.count("Muon on 6 tensors: 4 steps") == 2 and text.count(" yes ") == 4, text


def test_what_the_summary_says_of_each_kind_of_step(tmp_path):
    (tmp_path / "train.py").write_text(f"""{TRAIN}
class Lookahead:
    def __init__(self, ps):
        self.inner = torch.optim.Adagrad(ps)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()

halve = torch.compile(lambda p: p.mul_(0.5), backend="eager")

class Calling(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            halve(p)

class Looking(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad.nonzero()

train(lambda ps: torch.optim.AdamW(ps, fused=True))
train(step=torch.compile(lambda optimizer: optimizer.step(), backend="eager"))
train(Lookahead), train(Calling), train(Looking)
train(torch.optim.Adamax, lambda optimizer: optimizer.step(lambda: time.sleep(0.2)))
""")
    parts = dict(re.findall(r"foreach_backend: (\w+)\b(.*(?:\n  .*)*)", summary(tmp_path, "train.py")))
    assert "`fused=True` already" in parts["AdamW"] and "its step is compiled" in parts["SGD"]
    assert "Lookahead.step" in parts["Adagrad"] and "calls compiled code" in parts["Calling"]
    assert re.search(r"first fallback: nonzero: .*train.py:\d+: p.grad.nonzero", parts["Looking"])
    assert float(re.search(r"([\d.]+)% of", parts["Adamax"])[1]) < 20


def test_what_cannot_be_started(tmp_path):
    def start(*words):
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, cwd=ROOT)
        return done.returncode, done.stderr

    for words, text in [
        (("-m", "foreach_backend", "run", "absent.py"), "absent.py"),
        (("-m", "foreach_backend", "run", "--compare"), "required"),
        (("-Em", "foreach_backend", "run", "train.py"), "leave out -I, -E"),
    ]:
        status, printed = start(*words)
        assert status == 2 and text in printed, printed
