"""The manual's snippets and the examples run, and its generated page is current."""

import re
import runpy
import socket
import textwrap

import op_table
import pytest
import torch
from support import ROOT, python

PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path):
    """A page's snippets run in order, as one script. Each `text` block is something that they print."""
    blocks = re.findall(r"```(python|text)\n(.*?)```", page.read_text(), re.DOTALL)
    script = tmp_path / "train.py"
    script.write_text("\n".join(textwrap.dedent(code) for language, code in blocks if language == "python"))
    printed = python("import runpy; runpy.run_path('train.py')", cwd=tmp_path).stdout
    steady = lambda text: re.sub(r"kernels built: \d+|[\d.]+ ms|\S*train.py:\d+", "", text)
    for language, text in blocks:
        assert language == "python" or steady(text) in steady(printed)


@pytest.mark.parametrize("name", ["demo", "custom_optimizer", "ema", "clip_and_step"])
def test_examples(name, capsys):
    with torch.enable_grad():
        runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")
    assert "unfused ops: 0" in capsys.readouterr().out


@pytest.mark.parametrize(("options", "text"), [((), "owned 4 of 8 matrices"), (("--offload",), "launches: 1, fused")])
def test_the_fsdp2_example_under_torchrun(options, text):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = ("--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", 2, ROOT / "examples/fsdp2.py")
    done = python("from torch.distributed.run import main; main()", *arguments, *options, GLOO_SOCKET_IFNAME="lo")
    assert text in done.stdout


def test_the_op_page_is_current():
    assert op_table.PAGE.read_text() == op_table.page(), "run tools/op_table.py"


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / (target or page.name)
            assert file.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {target}#{anchor}"
