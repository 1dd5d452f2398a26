"""`foreach_map` against the comprehension that it stands for."""

import collections
import enum
import functools
import itertools
import random
import threading

import numpy
import pytest
import torch
from support import assert_same, fell_back, has_reason, row_by_row, tensors
from torch.utils._pytree import tree_leaves

import foreach_backend as fb
from foreach_backend import reasons

SHAPES = [(5, 3), (7,), (), (0,)] * 5
Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "UP DOWN")


def outcome(run, each):
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    return run(each), torch.rand(2), random.random(), numpy.random.rand()


def compare(run, *why, exact=True):
    """`why` is the reason for running row by row, and its details, if it must."""
    want = outcome(run, row_by_row)
    with fb.explain() as report:
        got = outcome(run, fb.foreach_map)
    assert_same(got, want, exact)
    for a, b in zip(tree_leaves(got), tree_leaves(want)):
        assert type(a) is type(b)
        if isinstance(b, torch.Tensor):
            assert (a.requires_grad, a.is_inference()) == (b.requires_grad, b.is_inference())
            assert b.is_inference() or a._version == b._version
    assert fell_back(report) == bool(why), str(report)
    assert has_reason(report, *why) if why else report.launches > 0, str(report)
    return report


def on_rows(function, device="cpu", shapes=SHAPES):
    def run(each):
        ps, gs = tensors(shapes, device), tensors(shapes, device)
        for p, g in zip(ps, tensors(shapes, device)):
            p.grad = g
        states = [{"m": m, "count": 3, "history": [m + 1, 2.5]} for m in tensors(shapes, device)]
        return each(function, ps, gs, states), ps, gs, states, [p.grad for p in ps]

    return run


def _rebind(p, g, state):
    p.data = p * 2
    p.grad = p.grad + g
    return p


def _edit(p, g, state):
    state["m"] = state["m"] * 0.5 + g
    state["count"] += 1
    state["history"].append(state["history"].pop(0).add_(p))
    state["new"] = collections.deque([state["m"], None], maxlen=2)
    return state.pop("new")[0]


MAPPED = {
    "in place": lambda p, g, state: p.mul_(0.9).addcmul_(g, g, value=0.1),
    "containers": lambda p, g, state: (Pair(p + g, {"n": [p.numel(), g * 2]}), state, state["m"]),
    "data and grad": lambda p, g, state: p.data.sub_(p.grad, alpha=0.5),
    "views": lambda p, g, state: (
        p.view(-1)[1:].add_(1),
        p.detach(),
        (g * 2).flatten(),
        g.unsqueeze(0).mT if g.dim() else 0,
    ),
    "new tensors": lambda p, g, state: (torch.full(p.shape, 2.0, device=p.device).add_(g), p.new_ones(3), p.clone()),
    "a constant that changes": lambda p, g, state: (p.mul_(c := torch.tensor(2.0)), c.add_(1), p.add_(c)),
    "casts": lambda p, g, state: p.copy_((g.bfloat16() * 3).float()),
    "foreach ops": lambda p, g, state: torch._foreach_add_([p, g], [state["m"], p]) and None,
    "a mask": lambda p, g, state: p.__setitem__(g > 0, 1.0) if p.dim() else None,
    "rebinding": _rebind,
    "dropping a gradient": lambda p, g, state: setattr(p.add_(p.grad), "grad", None),
    "edits": _edit,
    "nested": lambda p, g, state: fb.foreach_map(lambda x: x.mul_(2), [p, g]),
    "a block inside": fb.fuse(lambda p, g, state: p.add_(g)),
}


@pytest.mark.parametrize("name", MAPPED)
def test_what_is_mapped(name, any_device):
    compare(on_rows(MAPPED[name], any_device))


def test_reductions(any_device):
    def step(p, g, state):
        total = torch.stack([p.norm(), g.norm()]).sum()
        return p.div_(total + 1), g - g.mean(0, keepdim=True)

    compare(on_rows(step, any_device, [(5, 3), (7,)] * 4), exact=False)


def _swallowed(p, g, state):
    try:
        return p.mul_(int(g.sum()))
    except Exception:
        return p


ROW_BY_ROW = {
    "a rounded number": (reasons.NEEDS_REAL_NUMBER, lambda p, g, state: p.mul_(round(float(g.sum())))),
    "a swallowed error": (reasons.NEEDS_REAL_NUMBER, _swallowed),
    "tolist": (reasons.READS_RAW_MEMORY, lambda p, g, state: p.tolist()),
    "data_ptr": (reasons.READS_RAW_MEMORY, lambda p, g, state: p.data_ptr() % 1),
    "bernoulli": (reasons.RANDOM_FROM_VALUES, lambda p, g, state: p.add_(torch.bernoulli(g.sigmoid()))),
    "Python's generator": (reasons.RANDOM, lambda p, g, state: p.mul_(random.gauss(0, 1))),
    "NumPy's generator": (reasons.RANDOM, lambda p, g, state: p.mul_(numpy.random.rand())),
    "hash": (reasons.USES_IDENTITY, lambda p, g, state: hash(p) % 1),
    "id": (reasons.USES_IDENTITY, lambda p, g, state: id(state) % 1),
    "nonzero": (reasons.NO_FUSED_FORM.after("`nonzero` cannot be recorded: "), lambda p, g, state: p.nonzero()),
    "storage_offset": (reasons.side_effect("it calls `storage_offset`"), lambda p, g, state: p.storage_offset()),
    "an attribute": (reasons.SETS_ATTRIBUTE, lambda p, g, state: setattr(p, "seen", 1)),
    "requires_grad": (reasons.SETS_ATTRIBUTE, lambda p, g, state: p.requires_grad_()),
    "an object": (reasons.GIVES_OBJECT.format("range"), lambda p, g, state: range(p.add_(1).dim())),
    "one list twice": (reasons.GIVES_HELD_CONTAINER, lambda p, g, state: [inner := [p + 1], inner]),
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_what_runs_row_by_row(name):
    why, function = ROW_BY_ROW[name]
    compare(on_rows(function), why)


def test_a_dropped_record_leaves_the_surroundings_as_they_were():
    def run(each):
        position, seen, table = 0, [], {"calls": 0}

        def step(p):
            nonlocal position
            position += 1
            table["calls"] += 1
            seen.append(p * position)

        return each(step, tensors(SHAPES)), position, seen, table

    compare(run, reasons.CHANGES_VARIABLE, "`position`")


def test_a_function_that_reads_back_what_it_changes():
    def run(each):
        flat, offset, by_name = torch.randn(1000), 0, {}

        def unflatten(p):
            nonlocal offset
            offset += p.numel()
            p.copy_(flat[offset - p.numel() : offset].view_as(p))

        each(unflatten, ps := tensors(SHAPES))
        each(lambda name, p: by_name.update({name: p}), "abc", ps[:3])
        return ps, by_name["b"] is ps[1]

    compare(run, reasons.CHANGES_VARIABLE, "`offset`")


def test_accumulators_and_scratch_space_outside_the_rows():
    def run(each):
        module, scratch = torch.nn.BatchNorm1d(3), functools.cache(torch.zeros)
        module.weight.grad = torch.ones(3)

        def accumulate(p):
            module.running_mean = module.running_mean + p

        def steal(p):
            gradient, module.weight.grad = module.weight.grad, None
            return p if gradient is None else p.add_(gradient)

        steps = (accumulate, steal, lambda p: p.add_(scratch(p.shape).copy_(p)))
        return [each(step, tensors([(3,)] * 4)) for step in steps], module.running_mean

    report = compare(run, reasons.CHANGES_VARIABLE, "`_buffers`")
    assert has_reason(report, reasons.WRITES_SHARED) and has_reason(report, reasons.REACHES_OPAQUE, "`scratch`")


def test_returned_views_are_what_autograd_expects():
    def run(each):
        ps = [torch.nn.Parameter(p) for p in tensors([(4, 2)] * 3)]
        with torch.enable_grad():
            results = each(lambda p: (p.data.view(-1), p.detach()[1], (y := p.data * 2), y.t()), ps)
            [view.mul_(2) for result in results for view in result]
        return results, ps

    compare(run)


SOURCES = {
    "iterator": (reasons.REACHES_OPAQUE, "`counter`"),
    "pop": (reasons.CHANGES_VARIABLE, "`rates`"),
    "generator": (reasons.RANDOM,),
    "argument": (reasons.CHANGES_VARIABLE, "list"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_values_that_are_handed_out_row_by_row(source):
    def run(each):
        counter, rates, generator, log = itertools.count(), list(range(20)), numpy.random.default_rng(0), []
        steps = {
            "iterator": lambda p, log: p.mul_(next(counter)),
            "pop": lambda p, log: p.mul_(rates.pop()),
            "generator": lambda p, log: p.mul_(generator.random()),
            "argument": lambda p, log: log.append(p.dim()),
        }
        return each(steps[source], ps := tensors(SHAPES), log=log), ps, log

    compare(run, *SOURCES[source])


def test_attributes_matter_only_if_they_are_read():
    def run(each, function):
        ps = tensors(SHAPES)
        for position, p in enumerate(ps):
            p.rate, p.owner = position, object()
        return each(function, ps)

    compare(lambda each: run(each, lambda p: p * getattr(p, "absent", 2)))
    compare(lambda each: run(each, lambda p: p * p.rate))
    compare(lambda each: run(each, lambda p: p * vars(p).get("rate")))
    compare(lambda each: run(each, lambda p: p * (p.owner is None)), reasons.HOLDS_OBJECT.format("object"))
    compare(lambda each: run(each, lambda p: setattr(p, "rate", p.rate + 1) or p * p.rate), reasons.SETS_ATTRIBUTE)


def test_a_row_that_is_singled_out_by_is():
    def run(each):
        ps = tensors(SHAPES)
        special = ps[4]
        return each(lambda p: p * (0 if p is special else 2), ps)

    def run_on_a_model(each):
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
        return each(lambda p: p * (0 if p is model[1].weight else 2), model.parameters())

    compare(run, reasons.COMPARES_IDENTITY)
    compare(run_on_a_model, reasons.COMPARES_IDENTITY)


def test_values_that_only_look_equal_are_of_different_classes():
    values = [1, 1.0, True, 0.0, -0.0, numpy.float32(1), numpy.float64(1), 2**70, "a" * 30, Mode.UP, Mode.DOWN, 1j] * 2

    def run(each):
        return each(lambda p, x: (p + 1, repr(x), str(type(x))), tensors([(3,)] * len(values)), values)

    compare(run)


def test_rows_in_one_buffer_and_aliases_within_a_row(any_device):
    def run(each):
        flat = torch.randn(3 + 8 * 12, device=any_device)
        ps = list(flat[3:].view(8, 3, 4))
        each(
            lambda p, same, part: (p.add_(1), same.mul_(2), part.sub_(3)), ps, [p.data for p in ps], [p[1:] for p in ps]
        )
        return flat, each(lambda a, b: a.mul_(2) + b, ps, [p if at % 2 else p.clone() for at, p in enumerate(ps)])

    compare(run)


@pytest.mark.parametrize("kind", ["captured", "read by the host", "numpy", "columns", "one dict"])
def test_overlaps(kind):
    def run(each):
        matrix, state = torch.randn(6, 6), {"n": 0}
        rows, view = list(matrix), matrix[2]
        if kind == "captured":
            each(lambda p: p.add_(view), rows)
        elif kind == "read by the host":
            each(lambda p: p.add_(view[0].item()), rows)
        elif kind == "numpy":
            each(torch.Tensor.add_, rows[1:], [torch.from_numpy(x.numpy()) for x in rows[:-1]])
        elif kind == "columns":
            each(torch.Tensor.add_, list(matrix.T), rows)
        else:
            each(lambda p, state: state.update(n=state["n"] + 1), rows, [state] * 6)
        return matrix, state

    others = {"columns": reasons.OVERLAPS_OPERAND, "one dict": reasons.EDITS_OVERLAP}
    compare(run, others.get(kind, reasons.ROWS_OVERLAP))


def test_shared_tensors_may_be_read_but_not_changed():
    def run(each, change):
        rate = torch.tensor([0.5])
        return each(
            lambda p, rate: (change(rate), p * rate * rate.item() * (rate + 1))[1], tensors(SHAPES), rate=rate
        ), rate

    compare(lambda each: run(each, lambda rate: None))
    for change in (torch.Tensor.neg_, lambda x: setattr(x, "data", x + 1), lambda x: x.unsqueeze_(0).squeeze_(0)):
        compare(lambda each, change=change: run(each, change), reasons.WRITES_SHARED)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_modes(mode):
    def run(each):
        ps = [torch.nn.Parameter(p) for p in tensors(SHAPES)]
        with mode():
            return each(lambda p, g: (p.sub_(g), p * g), ps, tensors(SHAPES))

    compare(run)


def test_gradients_flow():
    def run(each):
        ps = [p.requires_grad_() for p in tensors(SHAPES)]
        with torch.enable_grad():
            return torch.autograd.grad([y.sum() for y in each(lambda p: p.view(-1) * 3, ps)], ps)

    compare(run, reasons.NEEDS_GRAD)


def test_an_error_comes_at_its_row_and_unequal_lengths_at_once():
    ps, gs = [torch.zeros(3) for _ in range(6)], [torch.ones(3 + (at == 4)) for at in range(6)]
    with pytest.raises(ValueError, match="6 items and list 2 has 5"):
        fb.foreach_map(torch.Tensor.add_, ps, gs[:5])
    with pytest.raises(RuntimeError, match="size"):
        fb.foreach_map(torch.Tensor.add_, ps, gs)
    assert [p[0].item() for p in ps] == [1, 1, 1, 1, 0, 0]
    with pytest.raises(TypeError, match="list"):
        fb.foreach_map(ps, gs)


def test_one_call_per_class_and_one_launch_for_all(capsys):
    ps = tensors(SHAPES)
    with fb.explain() as report:
        fb.foreach_map(lambda p: print(p.add_(1).dim(), end=""), ps)
    assert (report.launches, report.fused_ops) == (1, len(ps))
    assert capsys.readouterr().out == "2101"


def test_pending_work_comes_first_and_a_graph_takes_it_as_a_loop(way):
    def loop(each, ps):
        return [y + 1 for y in each(lambda p, g: p.mul_(g), [p.add_(1) for p in ps], [p * 2 for p in ps])]

    wrap = fb.fuse if way == "eager" else torch.compile(backend="foreach", fullgraph=True)
    compare(lambda each: (wrap(loop) if each is fb.foreach_map else loop)(each, tensors(SHAPES)))


def test_threads_map_side_by_side():
    lists = [[torch.zeros(5) for _ in range(9)] for _ in range(3)]

    def work(ps):
        for _ in range(200):
            fb.foreach_map(lambda p: p.add_(1), ps)
            random.random()

    threads = [threading.Thread(target=work, args=(ps,)) for ps in lists]
    with fb.explain() as report:
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert report.launches == 600 and {p[0].item() for ps in lists for p in ps} == {200}


def test_tree_map_follows_torch_s_pytrees():
    new = lambda: collections.OrderedDict(a=Pair(*tensors([(3,)] * 2)), b={"x": tensors([(3,)] * 4), "none": None})
    function = lambda a, b: None if a is None else a + b
    first, second = new(), new()
    second["b"] = dict(reversed(second["b"].items()))
    with fb.explain() as report:
        got = fb.tree_map(function, first, second)
    assert_same(got, torch.utils._pytree.tree_map(function, first, second))
    assert (type(got), type(got["a"]), report.launches) == (collections.OrderedDict, Pair, 1)
    assert fb.tree_map(function, {}, {}) == {}
    second["b"]["other"] = second["b"].pop("none")
    with pytest.raises(ValueError, match="none"):
        fb.tree_map(function, first, second)
