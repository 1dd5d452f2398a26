"""`fuse(optimizer)`, with and without the promise of independence, against the plain optimizer."""

import copy
import gc
import pickle
import random
import types
import weakref
from collections import deque

import numpy
import pytest
import torch
from support import assert_same, fell_back, has_reason, independent, tensors, with_gradients
from support.cuda_double import device as typed_device
from support.exactness import CUDA_RULES
from torch.optim import AdamW, lr_scheduler

import foreach_backend as fb
from foreach_backend import reasons

SHAPES = [(4, 3), (5,), ()] * 8


@pytest.fixture(params=[False, True], ids=["block", "independent"])
def wrap(request):
    return lambda optimizer: fb.fuse(optimizer, independent=request.param)


def parameters(device="cpu"):
    return [torch.nn.Parameter(p) for p in tensors(SHAPES, device)]


def train(optimizer, steps=8, before=lambda step: None):
    results = []
    for step in range(steps):
        for p in (ps := [p for group in optimizer.param_groups for p in group["params"]]):
            p.grad = torch.randn_like(p)
        before(step)
        results.append(optimizer.step())
    return ps, [p.grad for p in ps], _plain(optimizer.state_dict()), results


def _plain(held):
    if isinstance(held, dict):
        return [(key, _plain(held[key])) for key in sorted(held, key=str)]
    return [_plain(x) for x in held] if isinstance(held, (list, deque)) else held


def compare(run, wrap, *why, exact=True):
    """`why` is the reason for a step on every parameter, and its details, if there must be one.

    AdamW is not exact on the CPU, where ATen's `sqrt` is not correctly rounded.
    """
    outcomes = []
    for candidate in (lambda optimizer: optimizer, wrap):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        with fb.explain() as report:
            outcomes.append((run(candidate), torch.rand(1), random.random(), numpy.random.rand()))
    assert_same(*outcomes, exact)
    assert report.launches > 0
    assert fell_back(report) == bool(why) and (not why or has_reason(report, *why)), str(report)
    return report


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_with_a_scheduler(wrap, scheduler_first):
    def run(wrap):
        optimizer = torch.optim.SGD(parameters(), momentum=0.9)
        scheduler = lr_scheduler.OneCycleLR(optimizer if scheduler_first else wrap(optimizer), 0.1, 20)
        assert wrap(optimizer) is optimizer
        return train(optimizer, before=lambda step: step and scheduler.step())

    compare(run, wrap)


@pytest.mark.parametrize("foreach", [False, True])
def test_stock_adamw(wrap, foreach, device):
    exact = CUDA_RULES if device == "cuda" and not typed_device.IS_ON else False
    compare(lambda wrap: train(wrap(AdamW(parameters(device), foreach=foreach, amsgrad=True))), wrap, exact=exact)


def test_hooks_and_the_closure_run_once_and_see_everything(wrap):
    def run(wrap):
        optimizer, seen = AdamW(ps := parameters()), []
        look = lambda optimizer, *_: seen.append([p.detach().clone() for p in optimizer.param_groups[0]["params"]])
        optimizer.register_step_pre_hook(look)
        wrap(optimizer).register_step_post_hook(look)

        def closure():
            optimizer.zero_grad()
            look(optimizer)
            (loss := sum((p * p).sum() for p in ps)).backward()
            return loss.detach()

        return [optimizer.step(closure=closure) for _ in range(5)], seen

    compare(run, wrap, exact=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_plain_and_a_checkpoint_loads(wrap, duplicate):
    def run(wrap):
        train(optimizer := wrap(AdamW(parameters())), 3)
        other = duplicate(optimizer)
        with fb.explain() as report:
            train(other, 2)
        assert report.launches == 0
        optimizer.load_state_dict(duplicate(other.state_dict()))
        return train(optimizer), train(other)

    compare(run, wrap, exact=False)


@pytest.fixture
def no_collector():
    train(independent(AdamW(parameters())), 3)  # first imports leave cycles of their own
    gc.disable()
    yield
    gc.enable()


class Drawing(AdamW):
    def step(self):
        super().step()
        random.random()


@pytest.mark.parametrize("scheduled", ["never", "before", "after"])
@pytest.mark.parametrize(
    ("kind", "promised"),
    [
        *((kind, promised) for kind in (AdamW, torch.optim.Adafactor) for promised in (False, True)),
        pytest.param(Drawing, True, marks=pytest.mark.falls_back),
    ],
)
def test_a_dropped_one_is_freed_at_once(kind, promised, scheduled, no_collector):
    optimizer = kind(ps := parameters())
    scheduler = scheduled == "before" and lr_scheduler.StepLR(optimizer, 1)
    fb.fuse(optimizer, independent=promised)
    scheduler = scheduler or (scheduled == "after" and lr_scheduler.StepLR(optimizer, 1))
    train(optimizer)
    assert type(optimizer) is kind
    watched = [weakref.ref(x) for x in (optimizer, ps[0], [*optimizer.state[ps[0]].values()][-1].untyped_storage())]
    del optimizer, ps, scheduler
    assert [ref() for ref in watched] == [None] * 3


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_kept_step_keeps_its_optimizer(wrap, scheduled):
    optimizer = torch.optim.SGD(ps := with_gradients(), lr=1.0)
    want = [p - p.grad for p in ps]
    assert not scheduled or lr_scheduler.StepLR(optimizer, 1)
    step = wrap(optimizer).step
    del optimizer
    gc.collect()
    with fb.explain() as report:
        step()
    assert_same(ps, want)
    assert report.launches == 1


def test_nothing_that_is_replaced_is_held(no_collector):
    optimizer = independent(Custom(ps := parameters(), lambda self, i, p, state: state.setdefault("m", p * self.scale)))
    optimizer.scale = torch.tensor(2.0)
    train(optimizer, 3)
    watched = [weakref.ref(x) for x in (optimizer.scale, ps[0], ps[0].grad, optimizer.state[ps[0]]["m"])]
    optimizer.scale = None
    del optimizer.state[ps[0]], optimizer.param_groups[0]["params"][0], ps
    assert [ref() for ref in watched] == [None] * 4


def test_other_instances_still_compile_whole(wrap):
    kind = type("Kind", (torch.optim.Optimizer,), {"step": lambda self: [p.mul_(2) for p in self.weights]})
    wrap(kind(parameters(), {}))
    other = kind(ps := parameters(), {})
    other.weights = ps
    want = [p * 2 for p in ps]
    with fb.explain() as report:
        torch.compile(lambda: other.step(), backend="foreach")()
    assert_same(ps, want)
    assert report.launches == 1


@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_another_instance_compiles_beside_its_scheduler(wrap):
    fused, other = (torch.optim.SGD(with_gradients(), lr=0.5) for _ in range(2))
    lr_scheduler.StepLR(fused, 1), wrap(fused)
    scheduler, ps = lr_scheduler.StepLR(other, 1), other.param_groups[0]["params"]
    want = [p - 0.5 * p.grad for p in ps]
    with fb.explain() as report:
        torch.compile(other.step, backend="foreach")()
    scheduler.step()
    assert_same(ps, want)
    assert report.launches == 1


@pytest.mark.falls_back
def test_a_step_that_other_code_has_wrapped():
    def run(wrap):
        optimizer, calls = torch.optim.SGD(parameters()), []
        optimizer.step = lambda step=optimizer.step: calls.append(step())
        return train(wrap(wrap(optimizer))), calls

    compare(run, independent, reasons.WRAPPED_STEP)


@pytest.mark.falls_back
def test_an_audit_that_the_allowance_has_no_room_for(monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "1")
    compare(
        lambda wrap: train(wrap(type("Own", (torch.optim.SGD,), {})(with_gradients([(1,)] * 4000))), 1),
        independent,
        reasons.AUDIT_TOO_LARGE,
    )


@pytest.mark.falls_back
def test_a_long_audit_sees_one_late_position():
    rate = lambda self, position, p, state: state.setdefault("m", p * 2) + (position == 2900)
    compare(
        lambda wrap: train(wrap(Custom(with_gradients([(2,)] * 3000), rate)), 1), independent, reasons.BROKEN_PROMISE
    )
    rate = lambda self, position, p, state: state.setdefault("m", p * 2).add_(p * 3 + 1)
    compare(lambda wrap: train(wrap(Custom(with_gradients([(2,)] * 3000), rate)), 2), independent)


def test_what_fuse_refuses():
    for wrong in ([], torch.nn.ReLU(), AdamW):
        with pytest.raises(TypeError, match=type(wrong).__name__):
            fb.fuse(wrong)
    with pytest.raises(TypeError, match="foreach_map"):
        fb.fuse(print, independent=True)


class Custom(torch.optim.Optimizer):
    """Steps each parameter by `rate(self, position, p, state)`."""

    def __init__(self, ps, rate, begin=lambda self: None):
        super().__init__(ps, {})
        self.rate, self.begin, self.count, self.settings = rate, begin, 0, types.SimpleNamespace(rate=0.5)

    def step(self, closure=None):
        self.count += 1
        self.begin(self)
        loss = closure() if closure else None
        for group in self.param_groups:
            for position, p in enumerate([p for p in group["params"]]):
                if p.grad is not None:
                    p.sub_(p.grad * self.rate(self, position, p, self.state[p]))
        return loss


def _queue(self, position, p, state):
    state.setdefault("queue", deque(maxlen=3)).append(p.grad.clone())
    state.setdefault("nested", [[], [torch.zeros(p.shape)]])[1][0].add_(p)
    return state["queue"][0]


def _counters(self, position, p, state):
    state["int"] = state.get("int", 0) + 1
    state.setdefault("tensor", torch.tensor(0.0)).add_(1)
    state.setdefault("product", torch.tensor(1.0)).mul_(0.9)
    return state["product"] * p.grad / (state["int"] + state["tensor"].item())


def _count_in_state(self):
    self.state["steps"] = self.state.get("steps", 0) + 1
    self.state.setdefault("k", torch.zeros(1)).add_(1)
    self.param_groups[0]["step"] = self.count


KEPT = {
    "containers in the state": (_queue,),
    "counters": (_counters,),
    "counters under names": (lambda self, *_: self.state["steps"] / self.state["k"].item(), _count_in_state),
    "the length of the group": (lambda self, *_: 1 / len(self.param_groups[0]["params"]),),
    "an object's setting": (lambda self, *_: self.settings.rate / self.count,),
    "state that is dropped": (lambda self, position, p, state: self.count % 3 or len(self.state.pop(p)),),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_promise(name):
    def run(wrap):
        def meddle(step):
            optimizer.settings.rate += 1
            ps[step].grad = None if step == 4 else ps[step].grad

        optimizer = wrap(Custom(ps := parameters(), *KEPT[name]))
        return train(optimizer, before=meddle), optimizer.count

    compare(run, independent)


def _tally(self, position, p, state):
    self.tally = getattr(self, "tally", 0) + 1
    return 1


def _remember(self, position, p, state):
    rate = getattr(self, "last", p.grad).max()
    self.last = p.grad
    return rate


def _running_average(self):
    self.total = torch.zeros(())
    for p in self.param_groups[0]["params"]:
        self.total.mul_(0.5).add_(p.grad.amax() if p.dim() else p.grad)


BROKEN = {
    "position": (reasons.BROKEN_PROMISE, lambda self, position, p, state: 0.9**position),
    "one position": (reasons.BROKEN_PROMISE, lambda self, position, p, state: 2 if position == 13 else 3),
    "their number": (reasons.BROKEN_PROMISE, lambda self, *_: 1 / sum(1 for _ in self.param_groups[0]["params"])),
    "a tally": (reasons.BROKEN_PROMISE, _tally),
    "a neighbour": (reasons.JOINS_ROWS, _remember),
    "a running average": (reasons.JOINS_ROWS, lambda self, *_: self.total, _running_average),
    "one tensor in every state": (
        reasons.GIVES_TO_SEVERAL_ROWS,
        lambda self, i, p, state: state.setdefault(self.count, self.one),
        lambda self: setattr(self, "one", torch.ones(())),
    ),
    "all the state": (reasons.USES_ALL_STATE, lambda self, *_: sum(1 for _ in self.state)),
    "ids": (
        reasons.USES_IDENTITY,
        lambda self, position, p, state: vars(self).setdefault("ids", {}).setdefault(id(p), position),
    ),
    "a list by position": (
        reasons.REACHES_LIST.format("list by `rates`"),
        lambda self, position, p, state: self.rates[position],
    ),
    "a host read": (reasons.NEEDS_REAL_NUMBER, lambda self, position, p, state: round(p.grad.flatten()[0].item())),
    "Python's generator": (reasons.RANDOM, lambda *_: random.random()),
    "NumPy's generator": (reasons.RANDOM, lambda *_: numpy.random.rand()),
}


@pytest.mark.filterwarnings("ignore:.*breaks the promise")
@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.parametrize("after", [0, 5], ids=["at once", "later"])
@pytest.mark.falls_back
def test_a_broken_promise_costs_no_value(name, after):
    why, rate, *begin = BROKEN[name]

    def run(wrap):
        def counted(self):
            _count_in_state(self)
            return self.count > after and begin and begin[0](self)

        optimizer = Custom(parameters(), lambda self, *row: rate(self, *row) if self.count > after else 0, counted)
        optimizer.rates = [random.random() for _ in SHAPES] if name == "a list by position" else None
        return train(wrap(optimizer), 10), optimizer.count, getattr(optimizer, "tally", None)

    compare(run, independent, why)


@pytest.mark.falls_back
def test_a_failing_speculation_is_not_paid_for_at_every_step(capsys):
    optimizer = independent(Custom(parameters(), lambda *_: random.random(), lambda self: print("begun")))
    train(optimizer, 100)
    assert optimizer.count == 100 and 100 < capsys.readouterr().out.count("begun") <= 108


class Staggered(torch.optim.Optimizer):
    def step(self):
        self.count = getattr(self, "count", 0) + 1
        for position, p in enumerate(self.param_groups[0]["params"]):
            p.sub_(p.grad * (2 if position + self.count == 18 else 3))


@pytest.mark.falls_back
def test_a_position_that_matters_only_in_a_later_step():
    compare(lambda wrap: train(wrap(Staggered(parameters(), {}))), independent, reasons.USES_POSITION)


@pytest.mark.falls_back
def test_a_count_of_missing_gradients():
    def run(wrap):
        count = lambda self: setattr(self, "missing", sum(p.grad is None for p in self.param_groups[0]["params"]))
        optimizer, seen = wrap(Custom(ps := parameters(), lambda *_: 0.5, count)), []

        def drop(step):
            seen.append(getattr(optimizer, "missing", None))
            for p in ps[: 3 * max(step - 2, 1) : 3]:
                p.grad = None

        return train(optimizer, before=drop), seen

    compare(run, independent, reasons.BROKEN_PROMISE, "`missing`")


@pytest.mark.falls_back
def test_gradients_in_a_small_buffer_of_the_optimizer_s_own():
    class Flat(Custom):
        def step(self):
            super().step()
            self.flat.zero_()

    def run(wrap):
        optimizer = wrap(Flat(ps := tensors([(3,)] * 12), lambda *_: 0.5))
        optimizer.flat = torch.randn(12, 3)
        for p, gradient in zip(ps, optimizer.flat):
            p.grad = gradient
        return optimizer.step(), ps

    compare(run, independent, reasons.ROWS_OVERLAP)


@pytest.mark.falls_back
def test_a_closure_keeps_the_modes_and_the_handlers_around_it():
    class Careful(Custom):
        def step(self, closure):
            try:
                with torch.autocast("cpu", enabled=self.casts):
                    return closure(), super().step()
            except KeyError:
                return "caught", super().step()

    def run(wrap):
        results = []
        for casts, closure in ((True, lambda: torch.is_autocast_enabled("cpu")), (False, lambda: {}[0])):
            optimizer = wrap(Careful(ps := parameters(), lambda *_: 0.5))
            optimizer.casts = casts
            for p in ps:
                p.grad = torch.ones_like(p)
            results.append((optimizer.step(closure), ps))
        return results

    report = compare(run, independent, reasons.LATE_CLOSURE)
    assert has_reason(report, reasons.CLOSURE_RAISED), str(report)


@pytest.mark.falls_back
def test_a_step_that_works_before_its_closure():
    def run(wrap):
        shift = lambda self: [p.add_(1) for p in self.param_groups[0]["params"]]
        optimizer = wrap(Custom(ps := parameters(), lambda *_: 0.5, shift))
        train(optimizer, 1)
        return [optimizer.step(lambda: ps[9].tolist()) for _ in range(4)], ps

    compare(run, independent, reasons.USES_STATE_EARLY)


@pytest.mark.falls_back
def test_a_parameter_listed_twice_or_tied_to_another():
    def run(wrap, foreach):
        ps = parameters()
        ps[3].data = ps[0].data
        return train(wrap(torch.optim.SGD(ps, momentum=0.5, weight_decay=0.5, foreach=foreach)))

    compare(lambda wrap: run(wrap, False), independent)
    compare(lambda wrap: run(wrap, True), independent, reasons.ROWS_OVERLAP)


class Wrapper(torch.optim.Optimizer):
    """As trainers make them: it has no state of its own."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def step(self):
        return self.inner.step()


def test_a_wrapper_passes_the_promise_on(capsys):
    def run(wrap):
        optimizer = wrap(Wrapper(Custom(parameters(), lambda *_: print(end=".") or 0.5)))
        train(optimizer, 3)
        capsys.readouterr()
        return train(optimizer, 2)

    compare(run, independent)
    assert capsys.readouterr().out == "." * 2 * 3


def test_watching_a_trap_does_not_spring_it():
    class Own(torch.optim.SGD):
        def step(self, closure):
            loss = closure()
            for group in self.param_groups:
                for p in group["params"]:
                    p.sub_(p.grad * 0.5)
            return loss

    ps, want = with_gradients(), [p - p.grad * 0.5 for p in with_gradients()]
    with fb.explain() as report:
        assert independent(Own([(str(at), p) for at, p in enumerate(ps)])).step(lambda: 3) == 3
    assert_same(ps, want)
    assert (report.launches, report.unfused_ops) == (1, 0), str(report)
