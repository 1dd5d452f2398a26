"""After `foreach_map` or a step with `independent=True`, all Python state is the plain run's."""

import collections
import contextlib
import functools
import gc
import logging
import sqlite3
import sys
import threading
import time
import types
import warnings
import weakref
from unittest import mock

import numpy
import pytest
import torch
from support import Each, assert_same, fell_back, has_reason, independent, row_by_row, with_gradients
from support.state_places import PLACES, UNWATCHABLE, WATCHED

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.watch.bytecode import of_code


def mapped(run):
    want = run(row_by_row)
    with fb.explain() as report:
        assert_same(run(fb.foreach_map), want)
    return report


def stepped(run):
    want = run(lambda optimizer: optimizer)
    with fb.explain() as report:
        assert_same(run(independent), want)
    return report


def steps(optimizer, count=4):
    for _ in range(count):
        optimizer.step()
    return optimizer.param_groups[0]["params"]


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize("fails", [False, True], ids=["to its end", "dropped midway"])
def test_a_count_of_rows(name, fails):
    def run(each):
        add, read = PLACES[name]()
        return each(lambda p: (add(p.dim()), p.mul_(2), fails and p.tolist())[1], with_gradients()), read()

    assert fell_back(mapped(run))


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.falls_back
def test_a_count_of_parameters(name):
    def run(wrap):
        add, read = PLACES[name]()
        return steps(wrap(Each(with_gradients(), lambda self, p: add(p.mul_(2).dim())))), read()

    assert fell_back(stepped(run))


@pytest.mark.parametrize(
    "name", [*WATCHED, *(pytest.param(name, marks=pytest.mark.falls_back) for name in UNWATCHABLE)]
)
def test_a_count_of_steps(name):
    def run(wrap):
        add, read = PLACES[name]()
        return steps(wrap(Each(with_gradients(), begin=lambda self: add(1)))), read()

    assert fell_back(report := stepped(run)) == (name in UNWATCHABLE), str(report)


@pytest.mark.parametrize("name", WATCHED)
def test_reading_costs_no_fusion(name):
    def run(each):
        add, read = WATCHED[name]()
        add(2), read()
        return each(lambda p: p * read(), with_gradients())

    assert not fell_back(report := mapped(run)), str(report)


def test_the_reason_names_the_object():
    guard = threading.Lock()

    def halve(p):
        with guard:
            return p / 2

    assert has_reason(mapped(lambda each: each(halve, with_gradients())), reasons.REACHES_OPAQUE, "lock by `guard`")


@pytest.mark.parametrize("base", [object, torch.nn.Module])
def test_a_method_of_an_object_that_holds_much_else(base):
    class Average(base):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(2000)))
            self.batches, self.lock, self.decay = iter(range(9)), threading.Lock(), 0.5

        def weight(self):
            return 1 - getattr(self, "decay", max(0.1, 0.2))

        @torch.no_grad()
        def update(self, p):
            return p.lerp_(p.grad, self.weight())

    assert not fell_back(report := mapped(lambda each: each(Average().update, with_gradients()))), str(report)


def test_state_that_comes_with_the_rows_or_the_modes():
    class Counting(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.Tensor.neg_
            return function(*args, **kwargs or {})

    def run(each):
        kind, made, ps = type("Kind", (), {"log": []}), [], with_gradients()
        each(lambda p, kind: kind.log.append(0), ps, [kind] * len(ps))
        factory = functools.partial(made.append, 0)
        each(lambda p, table: table["new"], ps, [collections.defaultdict(factory) for _ in ps])
        with Counting() as mode:
            each(torch.Tensor.neg_, ps)
        return ps, kind.log, made, mode.count

    mapped(run)


def test_the_order_of_a_dict_and_a_tensor_s_flag_are_put_back():
    def run(each):
        turns, flag, seen = collections.OrderedDict(a=1, b=2, c=3), torch.zeros(1), {"x": 0, "y": 0}

        def rotate(p):
            turns.move_to_end(first := next(iter(turns)))
            seen[name] = seen.pop(name := next(iter(seen)))
            return p * turns[first]

        flip = lambda p: p * flag.requires_grad_(not flag.requires_grad).requires_grad
        return each(rotate, with_gradients()), list(turns), list(seen), each(flip, with_gradients())

    mapped(run)


def test_a_key_that_was_removed_gets_its_place_back():
    def run(each):
        queue = dict.fromkeys(range(1, 30))
        return each(lambda p: queue.pop(first := next(iter(queue))) or p * first, with_gradients()), list(queue)

    mapped(run)


def test_an_array_on_a_row_s_memory():
    def run(each):
        values = numpy.ones((6, 2))
        return each(lambda p: p.add_(float(values[0, 0])), [torch.from_numpy(row) for row in values])

    assert has_reason(mapped(run), reasons.ROWS_OVERLAP)


def test_clocks_and_input_are_read_for_each_row(tmp_path):
    (tmp_path / "rates").write_text("\n".join(map(str, range(18))))

    def run(each, mode):
        with (tmp_path / "rates").open(mode) as file:
            return each(lambda p: p * int(file.readline()), with_gradients())

    for mode in ("r", "r+"):
        mapped(functools.partial(run, mode=mode))
    assert len(set(fb.foreach_map(lambda p: time.perf_counter_ns(), with_gradients()))) == 18


def test_output_costs_no_fusion(tmp_path, caplog):
    logger = logging.getLogger(__name__)

    def noisy(p, file):
        print("seen"), logger.warning("seen %s", p.dim()), file.write("seen"), sys.stderr.flush()
        warnings.warn("seen", stacklevel=1)
        return p * 2

    with (tmp_path / "log").open("w") as file, pytest.warns(UserWarning, match="seen"):
        assert not fell_back(report := mapped(lambda each: each(noisy, with_gradients(), file=file))), str(report)
    assert len(caplog.records) == 18 + 2


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_retry_loop_ends(caught):
    def retry(p):
        while True:
            try:
                return p * int(p.max())
            except caught:
                pass

    tracer = sys.gettrace()
    assert has_reason(mapped(lambda each: each(retry, with_gradients())), reasons.NEEDS_REAL_NUMBER)
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("mode", [torch.enable_grad, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_a_dropped_speculation_leaves_the_modes_as_they_were(mode):
    def modes():
        depth = torch.autocast_increment_nesting() and torch.autocast_decrement_nesting()
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), depth, torch.empty(0).is_meta

    def by_hand(p):
        (entered := mode()).__enter__()
        value = p.tolist()
        entered.__exit__(None, None, None)
        return value

    mapped(lambda each: (each(by_hand, with_gradients()), modes()))


def test_a_mode_that_each_row_flips():
    def flip(p):
        torch.set_grad_enabled(not torch.is_grad_enabled())
        return p * torch.is_grad_enabled()

    assert has_reason(mapped(lambda each: each(flip, [p.detach() for p in with_gradients()])), reasons.CHANGES_MODE)


@pytest.mark.parametrize("way", ["a closure", "a bound method", "a finalizer", "slots"])
def test_an_optimizer_that_is_reached_in_other_ways(way, monkeypatch):
    monkeypatch.setattr("foreach_backend.frontends.speculation.has_other_threads", lambda: False)
    finalized = []

    class Counted(Each):
        def count(self, _):
            self.steps += 1
            self.group = self.param_groups[0]
            self.group["lr"] = 1 / self.steps

    extra = {"a finalizer": {"__del__": lambda self: finalized.append(0)}, "slots": {"__slots__": ("steps",)}}

    def run(wrap):
        optimizer = type("Kind", (Counted,), extra.get(way, {}))(with_gradients())
        optimizer.steps, optimizer.update = 0, lambda self, p: p.mul_(self.group["lr"])
        optimizer.begin = (lambda _: optimizer.count(_)) if way == "a closure" else optimizer.count
        gc.collect()  # the plain run's optimizer must not be finalized during these steps
        before, ps = len(finalized), steps(wrap(optimizer))
        return ps, optimizer.steps, optimizer.group is optimizer.param_groups[0], len(finalized) - before

    assert not fell_back(report := stepped(run)), str(report)


@pytest.mark.falls_back
def test_a_broken_promise_ends_the_trust_and_is_warned_of():
    def update(self, p):
        self.position += 1
        p.mul_(2 if self.position == 9 and self.settings.late else 3)

    optimizer = independent(Each(with_gradients(), update, lambda self: setattr(self, "position", 0)))
    optimizer.update, optimizer.settings = lambda self, p: p.mul_(3), types.SimpleNamespace(late=True)
    steps(optimizer)
    optimizer.update = update
    with pytest.warns(RuntimeWarning, match="independent=True.*2 earlier steps"):
        optimizer.step()
    optimizer.update = lambda self, p: p.mul_(3)
    for _ in range(8):
        with fb.explain() as report, warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.step()
        assert fell_back(report)


@pytest.mark.falls_back
def test_a_count_whose_weight_was_zero_in_the_audit():
    def update(self, p):
        self.total += self.weight
        p.mul_(2)

    def run(wrap):
        optimizer = wrap(Each(with_gradients(), update, lambda self: setattr(self, "total", self.total + 0.5)))
        optimizer.total = optimizer.weight = 0.0
        steps(optimizer)
        optimizer.weight = 1.0
        return steps(optimizer), optimizer.total

    with pytest.warns(RuntimeWarning, match="`total`"):
        stepped(run)


@pytest.mark.parametrize(
    ("source", "computes"),
    [
        ("getattr(x, 'a')", False),
        ("getattr(x.y, 'a', f(1, [x]) + 2)", False),
        ("setattr(x, 'a', x.b * 2)", False),
        ("getattr(x, name)", True),
        ("getattr(x, 'a' + name)", True),
        ("getattr(x, 'a{}'.format(x), 1)", True),
        ("getattr(x, f'a{x}')", True),
        ("f(getattr, x, 'a')", True),
    ],
)
def test_which_calls_compute_a_name(source, computes):
    assert bool(of_code(eval(f"lambda x: {source}").__code__).globals & {"getattr", "setattr"}) == computes


def test_an_inlined_generator_is_no_comparison():
    assert not of_code((lambda xs: all(x for x in xs) and tuple(x for x in xs)).__code__).compares


def test_a_change_that_the_next_row_takes_back():
    def run(each):
        sign = [1]
        flip = lambda p: sign.append(-sign.pop()) or p * sign[0]
        return each(flip, with_gradients([(2,)] * 3 + [(3,)] * 2)), sign

    assert has_reason(mapped(run), reasons.CHANGES_VARIABLE, "`sign`")


DEPTH = 0


def _add_depth(p):
    p.add_(DEPTH)


def _one_level_down(p):
    global DEPTH
    DEPTH += 1
    try:
        _add_depth(p)
    finally:
        DEPTH -= 1


def test_a_global_that_is_set_and_restored():
    mapped(lambda each: (each(_one_level_down, ps := with_gradients()), ps, DEPTH))
    stepped(lambda wrap: (steps(wrap(Each(with_gradients(), lambda self, p: _one_level_down(p)))), DEPTH))
    assert DEPTH == 0


@pytest.mark.parametrize("taken_back", [0, 1])
def test_arrays_that_overlap(taken_back):
    def run(each):
        stats = numpy.zeros(2)
        hits, holder = stats[:1], types.SimpleNamespace(stats=stats)

        def later():
            holder.stats[1] += 1 - taken_back

        def count(p):
            hits[0] += 1
            later()
            hits[0] -= taken_back

        return each(count, with_gradients()), stats.tolist()

    mapped(run)


def test_the_identity_and_the_class_of_an_optimizer_s_parts():
    def run(wrap, scale):
        optimizer = Each(with_gradients(), lambda self, p: p.mul_(scale(self)))
        optimizer.scales = {id(optimizer): 2, id(optimizer.param_groups[0]): 3}
        return steps(wrap(optimizer))

    for part in (lambda self: self, lambda self: self.param_groups[0]):
        scale = lambda self, part=part: self.scales.get(id(part(self)), 1)
        assert not fell_back(stepped(functools.partial(run, scale=scale)))
    assert not fell_back(stepped(functools.partial(run, scale=lambda self: 1 + isinstance(self.state, dict))))


def test_state_that_a_library_keeps():
    def run(each):
        called, holder, database = mock.Mock(), types.SimpleNamespace(**{"a/b": []}), sqlite3.connect(":memory:")
        database.execute("create table seen (n)")
        ps, finalized = with_gradients(), []
        each(lambda p: called() and None, ps)
        each(lambda p: getattr(holder, "a/b").append(1), ps)
        each(lambda p: database.execute("insert into seen values (1)") and None, ps)
        each(lambda p: weakref.finalize(p, finalized.append, 1) and None, ps)
        with contextlib.closing(database):
            return len(called.call_args_list), vars(holder), database.total_changes, len(finalized)

    mapped(run)


def test_an_error_of_the_watcher_s_own_is_not_the_user_s():
    code = "def rate():\n try:\n  from . import fast\n except ImportError:\n  return 2"
    exec(code, scope := {"__name__": "script", "__package__": ""})

    def scale(p, rate):
        try:
            return p * rate()
        except Exception:
            return p * 1

    mapped(lambda each: each(scale, with_gradients(), rate=scope["rate"]))


def test_deep_recursion_runs_plainly():
    def down(n):
        try:
            return n and down(n - 1) + 1
        except RecursionError:  # the frame hook must not cause one
            return 0

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        report = mapped(lambda each: each(lambda p: p * down(3000), with_gradients()))
    finally:
        sys.setrecursionlimit(limit)
    assert has_reason(report, reasons.CALLS_TOO_DEEP)


def test_a_library_s_named_tuple_costs_no_fusion():
    assert not fell_back(mapped(lambda each: each(lambda p: p * (torch.__version__ >= "2.0"), with_gradients())))


def test_a_class_with_slots_is_not_kept_alive():
    kind = type("Rate", (), {"__slots__": ("value",)})
    rate, alive = kind(), weakref.ref(kind)
    rate.value = 2
    fb.foreach_map(lambda p, rate: p * rate.value, with_gradients(), rate=rate)
    del kind, rate
    gc.collect()
    assert alive() is None
