"""Native code that reaches a tensor's memory by itself gets the plain run's values, with no `flush()`."""

import ctypes
import functools
import operator
import shutil
import types

import pytest
import torch
from support import (
    ROOT,
    Each,
    assert_same,
    check,
    extensions,
    fell_back,
    has_reason,
    independent,
    lists,
    python,
    with_gradients,
)

import foreach_backend as fb
from foreach_backend import reasons

BINDINGS = ("by_pybind11", "by_c_api", "by_nanobind", "by_cython")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return functools.cache(lambda name: extensions.load(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def native(load):
    return load("by_pybind11")


def around(scale):
    """The native call reads and writes both a pending result and a tensor with a pending write."""

    def loop(ps):
        results = [p.add_(1) * 3 for p in ps]
        for x in (*ps, *results):
            scale(x)
        return [result.sub_(p.add_(1)) for p, result in zip(ps, results)]

    return loop


CALLS = {
    **{(name, "a function"): lambda m, x: m.scale(x) for name in BINDINGS},
    **{(name, "a method"): lambda m, x: m.Scaler().scale(x) for name in BINDINGS[1:]},
    ("by_pybind11", "without the GIL"): lambda m, x: m.scale_without_the_gil(x),
    ("by_pybind11", "a method without operands"): lambda m, x: m.Holder(x).scale(),
    ("by_pybind11", "a static method"): lambda m, x: m.Holder.scale_given(x),
    ("by_pybind11", "a property"): lambda m, x: m.Holder(x).scaled,
    ("by_pybind11", "by map"): lambda m, x: list(map(functools.partial(m.scale), [x])),
    ("by_pybind11", "a callback"): lambda m, x: m.scale_after(lambda: x.add_(1)),
    ("by_c_api", "a class method"): lambda m, x: m.Scaler.scale_given(x),
    ("by_c_api", "a constructor"): lambda m, x: m.Scaler(x),
    ("by_c_api", "a call"): lambda m, x: m.Scaler()(x),
    ("by_c_api", "a call of a new subclass"): lambda m, x: type("Own", (m.Scaler,), {})()(x),
    ("by_c_api", "an operator"): lambda m, x: m.Scaler() @ x,
    ("by_c_api", "a setter"): lambda m, x: setattr(m.Scaler(), "scaled", x),
    ("by_cython", "a constructor"): lambda m, x: m.Scaler(x),
}
SLOTS = {"in": operator.contains, "<": operator.lt, "setattr": lambda scaler, x: setattr(scaler, "any", x)}


@pytest.mark.parametrize("case", CALLS, ids=" ".join)
def test_each_kind_of_call(case, load):
    """The work before the calls is one launch, and the work after them another."""
    check("eager", around(functools.partial(CALLS[case], load(case[0]))), lists(1), launches=2)


@pytest.mark.parametrize("name", BINDINGS[1:])
def test_a_method_that_was_bound_earlier(name, load):
    check("eager", around(load(name).Scaler().scale), lists(1), launches=2)


@pytest.mark.parametrize("slot", SLOTS)
def test_other_slots_of_a_class(slot, load):
    check("eager", around(functools.partial(SLOTS[slot], load("by_cython").Scaler())), lists(1), launches=2)


LATER = {
    ("by_pybind11", "returned"): lambda m: m.make_scale(),
    ("by_pybind11", "bound elsewhere"): lambda m: (m.bind_late(to := types.ModuleType("to")), to.late)[1],
    ("by_nanobind", "in a tuple"): lambda m: m.make_scales()[0],
}


@pytest.mark.parametrize("case", LATER, ids=" ".join)
def test_a_function_that_an_extension_makes_later(case, load):
    module = load(case[0])
    check("eager", lambda ps: around(LATER[case](module))(ps), lists(1), launches=2)


def test_counting_gpus_by_nvml_drops_no_record(monkeypatch):
    """Lightning sets this variable, and every stock step then calls ctypes on a build for CUDA."""
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    optimizer = fb.fuse(torch.optim.AdamW(ps := with_gradients()))
    plain = torch.optim.AdamW(copies := [p.detach().clone() for p in ps])
    for p, copy in zip(ps, copies):
        copy.grad = p.grad
    with fb.explain() as report:
        optimizer.step()
    plain.step()
    torch.testing.assert_close(ps, copies)
    assert report.launches and not fell_back(report) and "native code" not in str(report)


def test_a_hooked_function_keeps_its_hash(tmp_path):
    table = dict.fromkeys([extensions.load("by_c_api", tmp_path).scale, torch.add, torch.to_dlpack])
    with fb.fuse():
        assert all(function in table for function in list(table))


def test_a_function_that_ctypes_calls():
    scale = ctypes.PyDLL(str(extensions.library("by_pybind11"))).scale_in_place
    scale.argtypes, scale.restype = [ctypes.py_object], None
    check("eager", around(scale), lists(1), launches=2)


def test_const_access(native):
    check("eager", lambda ps: list(map(native.first, [p * 3 for p in ps])), lists(1))


def test_its_own_ops_are_not_recorded(native):
    check("eager", lambda ps: [native.negated(p.t()) for p in ps], lists(1, [(4, 3)] * 8), launches=0)


def test_a_kernel_that_a_call_registers_over_aten_s(native):
    def loop(ps):
        before = [-p for p in ps]
        native.let_neg_copy(True)
        try:
            during = [-p for p in ps]
        finally:
            native.let_neg_copy(False)
        return before, during, [-p for p in ps]

    check("eager", loop, lists(1), launches=2, unfused=6)


def test_an_error_comes_through_and_recording_goes_on(native):
    def loop(ps):
        with pytest.raises(ValueError, match="as asked"):
            native.fail()
        return [p * 3 for p in ps]

    check("eager", loop, lists(1))


@pytest.mark.parametrize("name", ["by_pybind11", "by_c_api", "by_cython"])
def test_a_library_that_is_loaded_in_the_block(name, tmp_path):
    extensions.library(name)
    ps = [torch.ones(3) for _ in range(4)]
    with fb.explain() as report, fb.fuse():
        module = extensions.load(name, tmp_path)
        results = around(module.scale)(ps)
    assert_same(results, [torch.full((3,), 7.0)] * 4)
    assert report.launches == 2 and getattr(module, "made_while_loading", 3) == 3


def test_a_library_that_is_only_loaded_costs_no_launch(native):
    check("eager", lambda ps: [p.mul_(2).add_(1) for p in ps], lists(1))


def test_functions_that_the_collector_has_frozen(tmp_path):
    shutil.copy(extensions.library("by_c_api"), tmp_path / "by_c_api.so")
    code = """
import gc, torch, by_c_api, foreach_backend as fb
gc.freeze()
ps = [torch.ones(2), torch.ones(2)]
with fb.fuse():
    results = [p * 3 for p in ps]
    by_c_api.scale(results[0]), by_c_api.Scaler()(results[1])
print(torch.cat(results).tolist())
"""
    assert python(code, cwd=tmp_path, PYTHONPATH=str(ROOT)).stdout == "[6.0, 6.0, 6.0, 6.0]\n"


@pytest.mark.parametrize("wrap", [fb.fuse, pytest.param(independent, marks=pytest.mark.falls_back)])
def test_a_native_step(wrap, native):
    def update(self, p):
        native.scale(m := self.state[p].setdefault("m", torch.zeros_like(p)).add_(p.grad))
        p.sub_(m)

    def train(wrap):
        optimizer = wrap(Each(ps := with_gradients(), update))
        return [optimizer.step() for _ in range(3)], ps

    assert_same(train(wrap), train(lambda optimizer: optimizer))


@pytest.mark.parametrize("name", BINDINGS)
def test_a_map_is_dropped(name, load):
    """The watcher refuses the functions of most binders even before they are called."""
    native = load(name)
    ps, want = with_gradients(), [(p + 1) * 2 for p in with_gradients()]
    with fb.explain() as report:
        fb.foreach_map(lambda p: native.scale(p.add_(1)), ps)
    assert_same(ps, want)
    assert has_reason(report, reasons.CALLS_NATIVE_CODE) if name == "by_c_api" else fell_back(report), str(report)


def test_a_compiled_loop(native):
    with pytest.warns(UserWarning, match="Dynamo does not know how to trace"):
        check("compile", around(native.scale), lists(1), launches=None, unfused=None)


def test_a_module_of_inductor_s_called_by_hand():
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.utils import run_and_get_code

    _, (source,) = run_and_get_code(torch.compile(lambda x: x + 1), torch.ones(4))
    call = PyCodeCache.load(source).call
    check("eager", lambda ps: [call([x]) for x in [p * 3 for p in ps]], lists(1, [(4,)] * 3))
