"""Places in which Python can keep a number. Each maker gives a function that adds to it, and one that reads it."""

import array
import collections
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import io
import itertools
import logging
import operator
import os
import queue
import sys
import threading
import types
import weakref

import numpy
import torch

WATCHED, UNWATCHABLE = {}, {}


def place(table):
    return lambda make: table.setdefault(make.__name__.replace("_", " ").strip(), make)


def _item(container, key):
    def add(n):
        container[key] += n

    return add, lambda: int(container[key])


def _attribute(holder):
    holder.count = 0

    def add(n):
        holder.count += n

    return add, lambda: holder.count


class _Slotted:
    __slots__ = ("count",)


@dataclasses.dataclass
class _Stats:
    count: int = 0


class _AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def _by_new_keys(counts):
    return lambda n: counts.update({torch.Size([2]): n}), lambda: sum(counts.values())


def _nested(depth):
    inner = outer = [0]
    for _ in range(depth):
        outer = {"inner": [outer]}

    def find():
        at = outer
        while type(at) is dict:
            at = at["inner"][0]
        return at

    return lambda n: find().append(n), lambda: sum(inner)


WATCHED |= {
    "a dict": lambda: _item({"n": 0}, "n"),
    "a wide dict": lambda: _item(dict.fromkeys(range(5000), 0), 4321),
    "a list": lambda: _item([0] * 100, 77),
    "a deque": lambda: _item(collections.deque([0]), 0),
    "a Counter": lambda: _item(collections.Counter(), "n"),
    "a defaultdict": lambda: _item(collections.defaultdict(int), (1, 2)),
    "a dict with new, equal keys": lambda: _by_new_keys(collections.Counter()),
    "a dict that is its own namespace": lambda: _item(_AttrDict(n=0), "n"),
    "a logger's attribute": lambda: _attribute(logging.Logger("counted")),
    "an OrderedDict": lambda: _item(collections.OrderedDict(a=0, b=0), "a"),
    "a UserDict": lambda: _item(collections.UserDict(n=0), "n"),
    "a ChainMap": lambda: _item(collections.ChainMap({}, {"n": 0}), "n"),
    "an ndarray": lambda: _item(numpy.zeros((3, 4))[:, ::2], (2, 1)),
    "an array": lambda: _item(array.array("q", [0]), 0),
    "an object": lambda: _attribute(_Stats()),
    "slots": lambda: _attribute(_Slotted()),
    "a namespace": lambda: _attribute(types.SimpleNamespace()),
    "a function's attribute": lambda: _attribute(lambda: None),
    "a class's attribute": lambda: _attribute(type("Counted", (), {})),
    "an enum's member": lambda: _attribute(enum.Enum("Phase", "WARM").WARM),
    "a module's variable": lambda: _attribute(types.ModuleType("counted")),
    "torch's module": lambda: _attribute(torch.optim),
    "torch's class": lambda: _attribute(torch.nn.Identity),
    "a tensor's attribute": lambda: _attribute(torch.zeros(1)),
    "a model's attribute": lambda: _attribute(torch.nn.Linear(1, 1)),
    "a container 200 deep": lambda: _nested(100),
}
UNWATCHABLE |= {
    "a C integer": lambda: _item((ctypes.c_long * 1)(), 0),
    "a memoryview": lambda: _item(memoryview(array.array("q", [0])), 0),
    "an array of objects": lambda: _item(numpy.array([0], dtype=object), 0),
    "a huge list": lambda: _item([0] * 2**21, 5),
    "a thread's local": lambda: _attribute(threading.local()),
}


@place(WATCHED)
def a_closure():
    count = 0

    def add(n):
        nonlocal count
        count += n

    return add, lambda: count


@place(WATCHED)
def a_global():
    variables = {}
    exec("def add(n):\n global count\n count = n + count\ncount = 0", variables)
    return variables["add"], eval("lambda: count", variables)


@place(WATCHED)
def a_default_argument():
    def add(n=None, *, seen=[]):  # noqa: B006
        return sum(seen) if n is None else seen.append(n)

    return add, add


@place(WATCHED)
def a_set():
    seen = set()
    return lambda n: seen.add((len(seen), n)), lambda: sum(n for _, n in seen)


@place(WATCHED)
def a_bytearray():
    seen = bytearray()
    return seen.append, lambda: sum(seen)


@place(WATCHED)
def a_partial():
    seen = []
    return functools.partial(list.insert, seen, 0), lambda: sum(seen)


@place(WATCHED)
def a_list_in_a_tuple_in_a_wide_list():
    rows = [(at, []) for at in range(300)]
    return lambda n: rows[299][1].append(n), lambda: sum(rows[299][1])


@place(WATCHED)
def a_computed_name():
    holder, parts = types.SimpleNamespace(my_log=[]), ("my", "log")
    return lambda n: getattr(holder, "_".join(parts)).append(n), lambda: sum(holder.my_log)


@place(WATCHED)
def an_attrgetter():
    holder, get = types.SimpleNamespace(my_log=[]), operator.attrgetter("my_log")
    return lambda n: get(holder).append(n), lambda: sum(holder.my_log)


@place(WATCHED)
def every_attribute():
    holder = types.SimpleNamespace(my_log=[])
    return lambda n: [log.append(n) for log in vars(holder).values()], lambda: sum(holder.my_log)


@place(WATCHED)
def a_shallow_copy():
    holder = types.SimpleNamespace(log=[])
    return lambda n: copy.copy(holder).log.append(n), lambda: sum(holder.log)


@place(WATCHED)
def a_special_method_and_a_property():
    class Meter:
        def __init__(self):
            self._log = []

        def __lshift__(self, n):
            self.latest = n

        latest = property(None, lambda self, n: self._log.append(n))

    meter = Meter()
    return lambda n: meter << n, lambda: sum(meter._log)


@place(WATCHED)
def a_weak_reference():
    stats = _Stats()
    reference = weakref.ref(stats)
    return lambda n: setattr(reference(), "count", reference().count + n), lambda: stats.count


@place(WATCHED)
def a_submodule_s_attribute():
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.ReLU()) for _ in range(40)))
    model[39][0].log = log = []
    return lambda n: model[39][0].log.append(n), lambda: sum(log)


@place(WATCHED)
def a_scheduler():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 1)
    scheduler.optimizer.step()
    return lambda n: [scheduler.step() for _ in range(n)], lambda: scheduler.last_epoch


@place(WATCHED)
def an_imported_module():
    sys.modules["counted_elsewhere"] = module = types.ModuleType("counted_elsewhere")
    module.log = []

    def add(n):
        from counted_elsewhere import log

        log.append(n)

    return add, lambda: sum(module.log)


@place(UNWATCHABLE)
def an_iterator():
    counter = itertools.count()
    return lambda n: [next(counter) for _ in range(n)], lambda: int(repr(counter)[6:-1])


@place(UNWATCHABLE)
def a_generator():
    def total(count=0):
        while True:
            count += (yield count) or 0

    next(running := total())
    return running.send, lambda: next(running)


@place(UNWATCHABLE)
def a_queue():
    waiting = queue.Queue()
    return waiting.put, lambda: sum(waiting.queue)


@place(UNWATCHABLE)
def a_string_buffer():
    buffer = io.StringIO()
    return lambda n: print("." * n, end="", file=buffer), lambda: len(buffer.getvalue())


@place(UNWATCHABLE)
def a_context_variable():
    count = contextvars.ContextVar("count", default=0)
    return lambda n: count.set(count.get() + n), count.get


@place(UNWATCHABLE)
def a_cache():
    cached = functools.cache(lambda: None)
    cached()
    return lambda n: [cached() for _ in range(n)], lambda: cached.cache_info().hits


@place(UNWATCHABLE)
def the_environment():
    os.environ["COUNTED"] = "0"
    return lambda n: os.environ.update(COUNTED=str(int(os.environ["COUNTED"]) + n)), lambda: int(os.environ["COUNTED"])


@place(UNWATCHABLE)
def the_globals():
    variables = {"count": 0}
    exec("def add(n): globals()['co' + 'unt'[:n + 9]] += n", variables)
    return variables["add"], lambda: variables["count"]


@place(UNWATCHABLE)
def a_method_that_print_calls():
    class Tally:
        count = 0

        def write(self, text):
            self.count += len(text)

    tally = Tally()
    return lambda n: print("." * n, end="", file=tally), lambda: tally.count


PLACES = WATCHED | UNWATCHABLE
