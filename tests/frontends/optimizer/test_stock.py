"""`fuse(optimizer)` runs torch's own classes once per shape, with no promise and no audit. These tests vouch for it."""

import copy
import gc
import inspect
import sys
import types
import weakref
from functools import partial

import pytest
import torch
from support import Each, assert_same, fell_back, has_reason, independent, with_gradients
from support.exactness import SAME_KERNELS
from torch.optim import SGD, AdamW, Optimizer

import foreach_backend as fb
from foreach_backend import reasons

CLASSES = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type)
    and issubclass(kind, Optimizer)
    and kind.__name__ not in ("Optimizer", "SparseAdam", "LBFGS")
]
UNUSUAL = dict.fromkeys(("amsgrad", "maximize", "nesterov", "centered"), True) | {"momentum": 0.5, "weight_decay": 0.25}
sgd = partial(SGD, lr=0.5, momentum=0.5)


def calls_of(name, run):
    calls = []
    sys.setprofile(lambda frame, event, what: event == "c_call" and what.__name__ == name and calls.append(name))
    try:
        run()
    finally:
        sys.setprofile(None)
    return len(calls)


def train(make, wrap, before=lambda optimizer, step: None, steps=6, device="cpu", shapes=((4, 3), (5,)) * 9):
    optimizer = wrap(make(ps := with_gradients(shapes, device)))
    with fb.explain() as report:
        for step in range(steps):
            for p in ps:
                p.grad = torch.randn(p.shape).to(device)
            before(optimizer, step)
            optimizer.step()
    return [ps, [p._version for p in ps], optimizer.state_dict()], report


def assert_like_plain(make, *args, exact=True, falls_back=False, **kwargs):
    got, report = train(make, fb.fuse, *args, **kwargs)
    assert_same(got, train(make, lambda optimizer: optimizer, *args, **kwargs)[0], exact)
    assert report.launches and fell_back(report) == falls_back, str(report)
    return got


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_each_class_passes_the_audit_that_it_is_spared(kind):
    def make(kind, ps):
        options = {name: value for name, value in UNUSUAL.items() if name in inspect.signature(kind).parameters}
        return kind([{"params": ps[:20]}, {"params": ps[20:], "lr": 0.02}], lr=0.01, **options)

    def skip_some(optimizer, step):
        for p in optimizer.param_groups[0]["params"][: 8 * (step == 1)]:
            p.grad = None

    run = partial(train, before=skip_some, steps=3, shapes=((4, 3), (5, 2)) * 16)
    (got, report), (audited, other) = (
        run(partial(make, kind), fb.fuse),
        run(partial(make, type("Own", (kind,), {})), independent),
    )
    assert_same((got, report.unfused_ops), (audited, other.unfused_ops), SAME_KERNELS)
    assert report.launches and not fell_back(report), str(report)
    if kind is not torch.optim.Muon:  # it computes in bfloat16, and has tests of its own
        assert_same(got[0], run(partial(make, kind), lambda optimizer: optimizer)[0][0], exact=False)


@pytest.mark.parametrize(
    ("kind", "options", "calls"),
    [(AdamW, {}, 1), (AdamW, {"independent": False}, 18), (type("Own", (AdamW,), {}), {}, 18)],
)
def test_only_a_stock_class_needs_no_promise(kind, options, calls):
    optimizer = fb.fuse(fb.fuse(kind(with_gradients()), **options))
    assert calls_of("addcdiv_", optimizer.step) == calls


@pytest.mark.parametrize("promised", [None, pytest.param(True, marks=pytest.mark.falls_back)])
def test_patched_code_is_not_stock(promised, monkeypatch):
    optimizer, seen, own = fb.fuse(sgd(with_gradients()), independent=promised), [], SGD._init_group
    for _ in range(3):
        optimizer.step()
    monkeypatch.setattr(SGD, "_init_group", lambda self, *args: seen.append(0) or own(self, *args))
    with fb.explain() as report:
        optimizer.step()
    assert seen == [0] and report.unfused_ops == bool(promised), str(report)
    assert has_reason(report, reasons.NOT_STOCK) != bool(promised), str(report)


def test_wrong_arguments_raise_at_any_step():
    optimizer = fb.fuse(sgd(with_gradients()))
    for _ in range(3):
        optimizer.step()
    with pytest.raises(TypeError, match="epoch"):
        optimizer.step(epoch=3)


@pytest.mark.parametrize("disabled", ["0", "1"])
@pytest.mark.parametrize("wrap", [fb.fuse, partial(fb.fuse, independent=False)])
@pytest.mark.parametrize("emptied", [lambda groups: groups, lambda groups: groups[0]["params"]])
def test_no_groups_or_no_parameters(emptied, wrap, disabled, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_DISABLE", disabled)
    emptied((optimizer := wrap(sgd(with_gradients()))).param_groups).clear()
    assert optimizer.step(lambda: 3) == 3


def first(optimizer):
    return optimizer.param_groups[0]["params"][0]


def tie(optimizer):
    ps = optimizer.param_groups[0]["params"]
    ps[2].data = ps[0].data


CHANGES = {
    "rate": lambda optimizer: optimizer.param_groups[0].update(lr=0.25),
    "flag": lambda optimizer: optimizer.param_groups[0].update(maximize=True),
    "no gradient": lambda optimizer: setattr(first(optimizer), "grad", None),
    "strides": lambda optimizer: setattr(first(optimizer), "grad", torch.ones(3, 4).t()),
    "no state": lambda optimizer: optimizer.state.pop(first(optimizer)),
    "new state": lambda optimizer: optimizer.state[first(optimizer)].update(momentum_buffer=torch.ones(4, 3)),
    "loaded": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "order": lambda optimizer: optimizer.param_groups[0]["params"].reverse(),
    "group": lambda optimizer: optimizer.add_param_group({"params": with_gradients(), "lr": 1.0}),
    "overlap": tie,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps(change):
    assert_like_plain(
        sgd, lambda optimizer, step: step == 3 and CHANGES[change](optimizer), falls_back=change == "overlap"
    )


@pytest.mark.parametrize(("owner", "name"), [(torch.Tensor, "mul_"), (torch, "_foreach_mul_")])
def test_a_patch_between_two_steps(owner, name, monkeypatch):
    optimizer, seen = fb.fuse(sgd(with_gradients(), foreach=owner is torch)), []
    for _ in range(3):
        optimizer.step()
    monkeypatch.setattr(owner, name, lambda *args: seen.append(0) or args[0])
    optimizer.step()
    assert len(seen) == (1 if owner is torch else 18)


def test_a_patch_of_a_function_that_the_step_reaches_indirectly(monkeypatch):
    optimizer = fb.fuse(sgd(ps := with_gradients(), foreach=True))
    for _ in range(3):
        optimizer.step()
    before = [p.clone() for p in ps]
    monkeypatch.setattr(sys.modules[Optimizer.__module__], "_group_tensors_by_device_and_dtype", lambda *_: {})
    optimizer.step()
    assert_same(ps, before)


def share_a_gradient(optimizer, step):
    optimizer.param_groups[0]["params"][1].grad = first(optimizer).grad


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("wrap", [fb.fuse, pytest.param(independent, marks=pytest.mark.falls_back)])
@pytest.mark.parametrize(
    ("make", "before"),
    [
        (partial(sgd, weight_decay=0.5, foreach=True), lambda optimizer, step: tie(optimizer)),
        (partial(sgd, nesterov=True, foreach=True), share_a_gradient),
        (lambda ps: AdamW([*ps, ps[0]]), lambda *_: None),
        (lambda ps: Each([*ps, ps[0]], lambda self, p: self.state[p].setdefault("m", p * 2).mul_(2)), lambda *_: None),
    ],
)
def test_overlapping_rows_of_one_class(make, before, wrap):
    run = lambda wrap: train(make, wrap, before, steps=3, shapes=[(4,)] * 24)[0]
    assert_same(run(wrap), run(lambda optimizer: optimizer), exact=False)


def test_a_rate_in_a_tensor_is_read_at_each_step(device):
    make = lambda ps: sgd(ps, lr=torch.tensor(0.5))
    assert_like_plain(make, lambda optimizer, step: optimizer.param_groups[0]["lr"].mul_(0.5), device=device)


def test_nothing_is_held_between_steps():
    optimizer = fb.fuse(sgd(ps := with_gradients()))
    for _ in range(4):
        optimizer.step()
    held = [weakref.ref(x) for x in (ps[0].grad, ps[0], optimizer)]
    gc.disable()
    try:
        optimizer.zero_grad()
        assert held[0]() is None
        del optimizer, ps
        assert not any(each() is not None for each in held)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [AdamW, sgd, torch.optim.Adagrad])
def test_fused_true_is_one_call(kind):
    def scale(optimizer, step):
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor(float(step == 2))

    make = partial(kind, fused=True)
    for before in (lambda *_: None, scale):
        assert_same(train(make, independent, before)[0], train(make, lambda optimizer: optimizer, before)[0])
    assert "batched calls" not in str(train(make, fb.fuse, steps=1)[1])  # a block is quicker
    _, report = train(make, independent, steps=1)
    assert "tensors 18, ops 18\n  _fused_" in str(report) and report.unfused_ops == 0, str(report)


def test_a_profiler_finds_nothing_to_complain_of(capfd):
    optimizer = fb.fuse(AdamW(with_gradients()))
    with torch.profiler.profile(record_shapes=True) as profile, fb.explain() as report:
        optimizer.step()
    assert any("foreach_backend::" in event.name for event in profile.events()) and not fell_back(report)
    assert "Exception" not in capfd.readouterr().err


class Wrapper:
    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


class Slotted:
    __slots__ = ("param_groups",)

    def step(self):
        pass


class Delegate:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self).get("inner", object), name)


@pytest.mark.parametrize(
    "wrap", [Wrapper, Delegate, lambda x: types.SimpleNamespace(step=x.step, param_groups=x.param_groups)]
)
def test_any_object_with_a_step_and_groups(wrap):
    plain, inner = sgd(want := with_gradients()), sgd(got := with_gradients())
    duck = wrap(inner)
    assert fb.fuse(fb.fuse(duck)) is duck
    with fb.explain() as report:
        duck.step(), plain.step()
    assert report.launches == 1
    twin = copy.deepcopy(duck)
    twin.step()
    assert_same(got, want)


def test_other_objects_are_told_what_to_do():
    with pytest.raises(TypeError, match=r"obj\.update = fuse\(obj\.update\)"):
        fb.fuse(types.SimpleNamespace(update=print))
    (slotted := Slotted()).param_groups = []
    with pytest.raises(TypeError, match="cannot replace the step of a Slotted"):
        fb.fuse(slotted)
