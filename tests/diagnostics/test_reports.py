"""A report names the line to change."""

import re

from support import fused, tensors

import foreach_backend as fb


def report_of(loop, way="eager", shapes=((4,), (9,), (16,))):
    with fb.explain() as report:
        fused(way, loop)(tensors(shapes))
    return str(report)


def test_the_read_is_blamed_and_not_the_ops_that_it_stranded():
    def loop(gs):
        for g in gs:
            norm = (g * 2).norm()
            if norm.item() > 0:
                continue

    text = report_of(loop, shapes=[(10,)] * 30)
    (entry,) = re.findall(r"unfused: (.*): no other tensor.*\((.*) bytes\)\n(.*)\n(.*)\n(.*)", text)[:1]
    counts, size, cause, site, remedy = entry
    assert set(counts.split(", ")) == {"mul x30", "linalg_vector_norm x30"} and text.count("unfused:") == 1
    assert int(size.replace(",", "")) >= 30 * 80
    assert "forced by" in cause and "norm.item()" in cause and "(g * 2).norm()" in site and "torch.where" in remedy


def test_fused_work_that_ran_early():
    def loop(gs):
        doubled = [g * 2 for g in gs]
        repr(doubled[0])
        return [g + 1 for g in gs]

    text = report_of(loop)
    assert re.search(r"early: fused ops x3: .*\(232 bytes\)\n  forced by .*repr\(doubled", text), text
    assert text.count("early:") == 1


def test_the_costliest_comes_first(way):
    def loop(gs):
        small = gs[0].flip(0)
        return small, gs[1].cumsum(0)

    text = report_of(loop, way, [(4,), (100_000,)])
    assert re.findall(r"unfused: (\w+) x1: .*\((.*) bytes", text) == [("cumsum", "400,000"), ("flip", "16")]
    assert text.count("change: ") == 2


def test_time_is_shown_by_activity():
    text = report_of(lambda gs: [(g.sign() + 1).ceil().neg().floor().sign() for g in gs * 20])
    recording, planning, building = map(
        float, re.search(r"recording (.*) ms, planning (.*) ms, building (.*) ms", text).groups()
    )
    assert recording > 0 and planning > 0 and building > 0


def test_nothing_is_counted_while_no_report_is_open():
    with fb.fuse():
        [g.cumsum(0).mul_(2).tolist() for g in tensors()]
    assert fb.jit.runtime.load().drain_events() == []
