"""How `fuse()` blocks behave: errors, nesting, threads, other modes, and what they hold back."""

import contextlib
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import RAGGED, adamw, adamw_inputs, assert_same, check, has_reason, lists, python, tensors
from torch.utils._python_dispatch import TorchDispatchMode

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.backends import kernels
from foreach_backend.backends.cpu.target import CpuTarget
from foreach_backend.errors import BuildError
from foreach_backend.jit import runtime


def halve(ps):
    return [p.mul_(0.5) for p in ps]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_keeps_the_work_before_it(error):
    ps = [torch.ones(3) for _ in range(4)]
    with pytest.raises(error), fb.explain() as report, fb.fuse():
        halve(ps[:3])
        raise error
    assert [p[0].item() for p in ps] == [0.5, 0.5, 0.5, 1] and report.launches == 1


def test_an_error_is_raised_at_its_own_line():
    ps, reached = [torch.ones(4), torch.ones(4), torch.ones(5)], []
    with pytest.raises(RuntimeError, match="must match"), fb.fuse():
        for p in ps:
            p.mul_(2).add_(torch.ones(4))
            reached.append(p)
    assert len(reached) == 2 and [p[0].item() for p in ps] == [3, 3, 2]


@contextlib.contextmanager
def failing_builds(error):
    fb.fuse()(halve)([])
    runtime.load().forget_schedules()
    with mock.patch.dict(kernels._kernels, clear=True), mock.patch.object(CpuTarget, "compile", side_effect=error):
        yield
    runtime.load().forget_schedules()


def test_a_failed_build_runs_the_ops_plainly():
    with failing_builds(BuildError("the disk is on fire")), pytest.warns(RuntimeWarning, match="on fire"):
        report = check("eager", adamw, adamw_inputs(), launches=0, unfused=8 * len(RAGGED))
    assert has_reason(report, reasons.BUILD_FAILED, "on fire")


def test_a_failed_build_in_strict_mode_raises_and_loses_nothing(monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_STRICT", "1")
    ps = [torch.ones(3), torch.ones(3)]
    with failing_builds(BuildError("the disk is on fire")), pytest.raises(RuntimeError, match="on fire"), fb.fuse():
        halve(ps)
    assert [p[0].item() for p in ps] == [0.5, 0.5]


def test_an_interrupted_build_still_does_the_work_once():
    ps = [torch.ones(3), torch.ones(3)]
    with failing_builds(KeyboardInterrupt), pytest.raises(KeyboardInterrupt), fb.fuse():
        halve(ps)
    assert [p[0].item() for p in ps] == [0.5, 0.5]


def test_torch_is_left_as_it_was():
    def state():
        keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        return list(map(str, keys)), dict(vars(torch.Tensor)), dict(vars(torch._C.TensorBase))

    fb.fuse()(halve)(tensors())
    before = state()
    with contextlib.ExitStack() as stack:
        stack.enter_context(fb.fuse())
        with contextlib.suppress(ZeroDivisionError), fb.fuse():
            raise ZeroDivisionError
        assert runtime.load().is_recording()
    assert state() == before and not runtime.load().is_recording()


def test_nested_blocks_and_one_object_used_twice():
    block = fb.fuse()

    def loop(ps):
        with block:
            halve(ps)
            with block:
                halve(ps)

    ps = [torch.ones(3), torch.ones(3)]
    with fb.explain() as report:
        loop(ps)
    assert [p[0].item() for p in ps] == [0.25, 0.25] and report.launches == 1


def test_blocks_in_several_threads():
    def work(seed):
        ps = [torch.full((n,), float(seed)) for n in (3, 50, 7000)]
        with fb.explain() as report:
            for _ in range(200):
                with fb.fuse():
                    for p in ps:
                        p.add_(1).neg_().neg_()
        return [p.unique().tolist() for p in ps], report.launches

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [([[seed + 200.0]] * 3, 200) for seed in range(4)]


def test_another_thread_in_a_block_sees_pending_work():
    ps, seen = [torch.ones(3), torch.ones(3)], []
    with fb.fuse():
        results = [p * 2 for p in ps]
        reader = threading.Thread(target=fb.fuse()(lambda: seen.append((results[0] + 1).sum().item())))
        reader.start()
        reader.join()
    assert seen == [9]


def test_a_dispatch_mode_sees_current_values():
    class Logging(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            seen.append(result.sum().item())
            return result

    seen = []
    with fb.fuse():
        xs = [torch.ones(3) * 2 for _ in range(2)]
        with Logging():
            xs[0].view(-1).add_(xs[1])
    assert seen == [6, 12]


def test_transforms_see_current_values():
    def loop(ps):
        scaled = [p * 2 for p in ps]
        return torch.func.grad(lambda x: (x * scaled[0]).sum())(scaled[1]), torch.vmap(torch.dot)(*scaled)

    check("eager", loop, lists(1, [(3, 4)] * 2), unfused=None)


def test_forward_mode_gradients_survive():
    def loop(ps):
        with torch.autograd.forward_ad.dual_level():
            duals = [torch.autograd.forward_ad.make_dual(p * 2, p * 2) for p in ps]
            return [torch.autograd.forward_ad.unpack_dual(x * x).tangent for x in duals]

    check("eager", loop, lists(1), launches=None, unfused=None)


@pytest.mark.parametrize("backend", ["foreach", "eager"])
def test_a_compiled_function_inside_a_block(backend):
    compiled = torch.compile(lambda xs: [x + 1 for x in xs], backend=backend)
    compiled(tensors())
    with torch.compiler.set_stance("fail_on_recompile"):
        report = check("eager", lambda ps: halve(compiled([p * 2 for p in ps])), lists(1), launches=None)
    assert report.launches == 2 + (backend == "foreach")


def test_higher_order_ops_inside_a_block():
    def loop(ps):
        ps = [p + 1 for p in ps]
        picked = torch.ops.higher_order.cond(ps[0].sum() > 0, lambda x: (x * 2,), lambda x: (x * 3,), (ps[1],))
        return picked, torch._higher_order_ops.foreach_map(torch.neg, ps)

    assert check("eager", loop, lists(1), launches=None, unfused=None).launches > 0


def test_inductor_s_function_called_without_dynamo():
    code = """
import torch, foreach_backend as fb
ps = [torch.ones(8) for _ in range(3)]
with fb.explain() as report, fb.fuse():
    read = torch._inductor.compile(torch.fx.symbolic_trace(lambda p: (p.sort()[0] * 2,)), [torch.ones(8)])
    results = [read(p)[0] for p in [p.add_(1) for p in ps]]
print([x[0].item() for x in results], report.launches)
"""
    assert python(code).stdout.strip() == "[4.0, 4.0, 4.0] 1"


def test_a_block_inside_a_compiled_function():
    check("compile", lambda ps: fb.fuse()(halve)(ps), lists(1), fullgraph=True)


def test_a_whole_training_loop_in_one_block(device):
    def train(wrap):
        torch.manual_seed(0)
        layers = [
            layer for _ in range(3) for layer in (torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh())
        ]
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5, foreach=False)
        with torch.enable_grad(), wrap():
            for _ in range(5):
                optimizer.zero_grad()
                (model(torch.randn(16, 8, device=device) * 2) - 1).square().mean().backward()
                optimizer.step()
        return model.state_dict()

    with fb.explain() as report:
        assert_same(train(fb.fuse), train(contextlib.nullcontext))
    assert report.launches >= 5 and report.kernels_built <= 6, str(report)


def test_a_chain_on_one_tensor_builds_nothing():
    report = check("eager", lambda ps: (ps[0] * 2 + 1).tanh().mul_(3), lists(1), launches=0, unfused=4)
    assert report.kernels_built == 0 and has_reason(report, reasons.ALONE)


def branch_on_each(ps):
    return [p.mul_(0.5).add_(1).sum().item() > 0 and p.neg_() for p in ps]


def test_a_loop_that_cannot_batch_stops_being_recorded():
    def count_dispatches(ps):
        with torch.profiler.profile() as profile:
            branch_on_each(ps)
        return [event.name for event in profile.events()].count("aten::mul_")

    report = check("eager", branch_on_each, lists(1, [(5,)] * 100), launches=None, unfused=None)
    assert has_reason(report, reasons.FORCED_ALONE)
    # A recorded op is dispatched a second time when it is replayed.
    assert 100 <= fb.fuse()(count_dispatches)(tensors([(5,)] * 100)) < 125


def test_the_same_ops_fuse_again_once_they_can():
    def reading(ps, read):
        for p in ps:
            p.mul_(0.5).add_(1)
            if read:
                p.tolist()

    def loop(ps):
        reading(ps[:50], read=True)
        reading(ps, read=False)

    report = check("eager", loop, lists(1, [(5,)] * 1000), unfused=None)
    assert report.fused_ops > 900
    check("eager", lambda ps: reading(ps, True), lists(1), launches=0, unfused=None)
    check("eager", lambda ps: reading(ps, False), lists(1))


def test_reading_a_step_count_does_not_split_the_batch():
    def loop(ps, steps):
        for p, step in zip(ps, steps):
            step += 1
            p.mul_(0.5).div_(step.item())

    make = lambda: (tensors(RAGGED * 5), [torch.tensor(float(at)) for at in range(30)])
    assert check("eager", loop, make, unfused=None).unfused_ops < 10  # the later counts need no call at all


def test_large_tensors_fuse_one_by_one_around_a_read_in_each_iteration():
    def loop(ps):
        for p in ps:
            update = (p * 2 + 1).abs()
            p.sub_(update, alpha=update.amax().item() > 0 and 0.5)

    report = check("eager", loop, lists(1, [(200, 200)] * 10), launches=None, unfused=None)
    assert (report.unfused_ops, report.launches) == (0, 10 + 1), str(report)


def test_temporaries_are_never_allocated_and_a_survivor_costs_no_launch():
    ps, gs = lists(2, [(1000,)] * 8)()
    for _ in range(2):
        with torch.profiler.profile(profile_memory=True) as profile, fb.explain() as report, fb.fuse():
            for p, g in zip(ps, gs):
                survivor = (g * g + 1).neg()
                p.add_(survivor)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 2 * 4000
    assert report.launches == 1
    assert_same(survivor, -(gs[-1] * gs[-1] + 1))


def test_a_long_block_does_not_hold_dropped_tensors_without_bound():
    totals, storages = [torch.zeros(1 << 22) for _ in range(20)], []
    with fb.fuse():
        for total in totals:
            gradient = torch.ones(1 << 22)
            storages.append(weakref.ref(gradient.untyped_storage()))
            total.add_(gradient)
        assert sum(storage() is not None for storage in storages) <= 13
    assert all(total[-1] == 1 for total in totals)


def test_many_steps_in_one_block_use_few_kernels():
    def loop(ps):
        for _ in range(500):
            for p in ps:
                p.mul_(-1).add_(1)

    report = check("eager", loop, lists(1), launches=None)
    assert len(report._launches) <= 2, str(report)


def test_the_default_dtype_is_the_one_at_the_call():
    def loop(xs):
        before = xs[0] / 2
        torch.set_default_dtype(torch.float64)
        after = [x / 2 for x in xs]
        torch.set_default_dtype(torch.float32)
        return before, after

    check("eager", loop, lists(1, dtype=torch.int32), unfused=1)


def test_saved_tensor_hooks_see_current_values():
    def loop(ws):
        scales = [w.abs().max() for w in ws]
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x / scales[0], lambda x: x * scales[0])
        with torch.enable_grad(), hooks:
            w = ws[0].detach().requires_grad_()
            return torch.autograd.grad((w * w).sum(), w)

    check("eager", loop, lists(1), unfused=None)


def test_a_block_that_outlives_inference_mode():
    @torch.inference_mode()
    def stream(x):
        with fb.fuse():
            for _ in range(3):
                x = x + 1
                yield x

    assert [x.sum().item() for x in stream(torch.ones(2))] == [4, 6, 8]


def test_a_tangent_is_written_after_its_readers():
    dual = torch.autograd.forward_ad
    with fb.fuse(), dual.dual_level():
        y = dual.make_dual(torch.ones(2), torch.ones(2))
        doubled = dual.unpack_dual(y).tangent * 2
        y.mul_(5)
    assert doubled.tolist() == [2, 2]


def test_a_signal_handler_waits_for_the_flush():
    def compile_and_signal(*args):
        signal.raise_signal(signal.SIGUSR1)
        raise BuildError("no build is wanted here")

    def scenario():
        ps, seen = [torch.ones(2), torch.ones(2)], []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(ps[0].tolist()))
        with failing_builds(compile_and_signal), fb.fuse():
            halve(ps)
        return seen

    before = signal.getsignal(signal.SIGUSR1)
    try:
        with pytest.warns(RuntimeWarning):
            assert scenario() == [[0.5, 0.5]]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_forked_child_can_step():
    code = """
import os, torch, foreach_backend as fb
torch.set_num_threads(2)
ps = [torch.zeros(1000) for _ in range(100)]
step = fb.fuse()(lambda: [p.add_(1) for p in ps])
step()
if os.fork() == 0:
    import signal; signal.alarm(30)
    step()
    os._exit(int(ps[0][0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(code).stdout.strip() == "2"
