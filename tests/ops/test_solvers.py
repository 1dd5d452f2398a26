"""Factorisations, solves and sorts run in batches, and one that fails still raises at its line."""

import pytest
import torch
from support import Each, assert_same, check, fell_back, has_reason, independent, row_by_row, with_gradients
from support.exactness import SAME_KERNELS
from torch import linalg

import foreach_backend as fb
from foreach_backend import reasons

SIZES = [4, 7] * 6


def definite(sizes=SIZES, device="cpu", batch=()):
    """Their eigenvalues lie well apart."""
    torch.manual_seed(0)
    noise = [torch.randn(*batch, n, n, dtype=torch.float64) / 16 for n in sizes]
    return [(x + x.mT + torch.arange(1.0, x.size(-1) + 1).diag()).to(device) for x in noise]


def rebuilt(values, vectors):
    """The signs of the vectors are free."""
    return (vectors * values.unsqueeze(-2)) @ vectors.mT


CALLS = {
    "eigh": lambda x: rebuilt(*linalg.eigh(x)),
    "eigvalsh": linalg.eigvalsh,
    "qr": lambda x: (*linalg.qr(x[..., :3]), linalg.qr(x, mode="r").R),
    "cholesky": lambda x: linalg.cholesky(x, upper=True),
    "cholesky_ex": lambda x: tuple(linalg.cholesky_ex(x)),
    "svd": lambda x: (lambda u, s, vh: (u * s.unsqueeze(-2)) @ vh)(*linalg.svd(x, full_matrices=False)),
    "inv": lambda x: linalg.inv(x).add_(1),
    "inv_ex": lambda x: tuple(linalg.inv_ex(x, check_errors=True)),
    "solve": lambda x: linalg.solve(x, x[..., :2] + 1),
    "solve for a vector": lambda x: linalg.solve(x, x.sum(-1) * 2),
    "cholesky_solve": lambda x: torch.cholesky_solve(x + 1, linalg.cholesky(x)),
    "solve_triangular": lambda x: linalg.solve_triangular(x, x * 2, upper=False),
    "matrix_power": lambda x: linalg.matrix_power(x, 3) + linalg.matrix_power(x, -2),
    "argsort": lambda x: (x.argsort(0), x.diagonal(0, -2, -1).sort(descending=True).values),
}


@pytest.mark.parametrize("batch", [(), (3,)], ids=["matrices", "stacks"])
@pytest.mark.parametrize("name", CALLS)
def test_the_calls_follow_the_shapes(device, name, batch):
    def calls(copies):
        xs = definite([4, 7] * copies, device, batch)
        with fb.explain() as report:
            got = fb.foreach_map(CALLS[name], xs)
        assert_same(got, row_by_row(CALLS[name], xs), exact=False)
        assert not fell_back(report), str(report)
        return report.launches + report.unfused_ops

    few, many = calls(3), calls(9)
    assert few == many or (batch and name == "solve for a vector")


def test_tolerances_are_not_taken_for_the_rows():
    xs, function = definite([4] * 4), lambda x: linalg.pinv(x, rtol=torch.tensor([0.1, 0.3, 0.6, 0.9], dtype=x.dtype))
    assert_same(fb.foreach_map(function, xs), row_by_row(function, xs), exact=False)


def test_a_form_that_cannot_raise_is_batched_in_a_block(device):
    loop = lambda xs: [linalg.cholesky_ex(x * 2).L + 1 for x in xs]
    check("eager", loop, lambda: [definite(device=device)], exact=False, launches=4)


def test_a_block_says_why_it_leaves_a_factorisation_plain():
    with fb.explain() as report, fb.fuse():
        for x in definite():
            linalg.cholesky(x * 2)
    assert has_reason(report, reasons.MAY_RAISE)


@pytest.mark.parametrize(
    "call",
    [
        linalg.cholesky,
        lambda x: linalg.inv(x * (x[0, 0] > 0)),
        lambda x: linalg.cholesky_ex(x, check_errors=True).L,
        lambda x: x.index_select(0, (x[0, :1] < 0) * 99),
    ],
    ids=["cholesky", "inv", "check_errors", "an index"],
)
def test_a_failure_raises_at_its_row(call):
    def run(each):
        xs = definite()
        xs[7].neg_()
        with pytest.raises((RuntimeError, IndexError)) as caught:
            each(lambda x: x.add_(call(x.mul_(2)).amax().sign()), xs)
        return type(caught.value), str(caught.value), xs

    assert_same(run(fb.foreach_map), run(row_by_row), SAME_KERNELS)


def test_an_index_of_a_row_s_own_is_checked_without_a_fallback():
    xs, pick = definite(), lambda x: x.index_select(1, x[0].argsort())[(x[:, 0] > 0).long() - 1] * 2
    with fb.explain() as report:
        assert_same(fb.foreach_map(pick, xs), row_by_row(pick, xs))
    assert not fell_back(report), str(report)


def count_of(name, run):
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    return sum(x.input_shapes[0][0] if len(x.input_shapes[0]) == 3 else 1 for x in profile.events() if x.name == name)


def checked(x):
    factor, info = linalg.cholesky_ex(x.mul_(2))
    return factor.add_(1) if info == 0 else x


@pytest.mark.parametrize("function", [lambda x: linalg.cholesky(x.mul_(2)).add_(1), checked], ids=["plain", "checked"])
def test_no_matrix_is_factorised_twice(function):
    optimizer = independent(Each(definite(), lambda self, p: p.add_(function(p).amax())))
    optimizer.step()
    assert count_of("aten::linalg_cholesky_ex", optimizer.step) == len(SIZES)


def test_a_failure_in_a_branch_that_no_row_takes():
    function, xs = lambda x: x + 1 if x[0, 0] < 0 else linalg.cholesky(x), [-x for x in definite()]
    with fb.explain() as report:
        assert_same(fb.foreach_map(function, xs), row_by_row(function, xs))
    assert not fell_back(report), str(report)


def test_results_that_would_outgrow_the_allowance_are_made_in_a_block(monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "1")
    xs, want = definite([64] * 16), definite([64] * 16)
    function = lambda x: x.copy_(linalg.inv(x))
    fb.foreach_map(function, definite([64]))
    with fb.explain() as report:
        assert count_of("aten::linalg_inv_ex", lambda: fb.foreach_map(function, xs)) == len(xs)
    assert_same(xs, row_by_row(function, want), exact=False)
    assert has_reason(report, reasons.COMMIT_TOO_LARGE)


@pytest.mark.falls_back
def test_a_step_that_catches_a_failure_batches_again():
    def update(self, p):
        try:
            p.grad.add_(linalg.cholesky(p).amax())
        except linalg.LinAlgError:
            p.neg_()

    def run(wrap):
        optimizer, reports = wrap(Each(ps := with_gradients([(4, 4)] * 12), update)), []
        torch._foreach_copy_(ps, definite([4] * 12))
        for step in range(5):
            ps[5].mul_(-1 if step == 2 else 1)
            with fb.explain() as report:
                optimizer.step()
            reports.append(fell_back(report))
        return (ps, [p.grad for p in ps]), reports

    (got, reports), (want, _) = run(independent), run(lambda x: x)
    assert_same(got, want, exact=False)
    assert reports == [False, False, True, False, False]


@pytest.mark.parametrize("size, count", [(8, 37), (24, 37), (64, 37), (64, 2)])
def test_the_bits_do_not_depend_on_the_threads(size, count):
    def run(threads):
        torch.set_num_threads(threads)
        xs = [x.float() for x in definite([size] * count)]
        return fb.foreach_map(lambda x: (*linalg.eigh(x @ x), linalg.qr(x).Q, linalg.inv(x)), xs)

    before = torch.get_num_threads()
    try:
        assert_same(run(3), run(1), SAME_KERNELS)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("function", [lambda x: x @ x, lambda x: x * x], ids=["product", "kernel"])
def test_all_threads_flush_denormals_as_the_caller_does(function):
    before, xs = torch.get_num_threads(), [torch.full((48, 48), 1e-20) for _ in range(200)]
    try:
        torch.set_num_threads(3)
        torch.ones(1 << 20).exp_()  # Threads that start later inherit the setting.
        torch.set_flush_denormal(True)
        with fb.explain() as report:
            got = fb.foreach_map(function, xs)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
    assert report.launches and not torch.stack(got).any()
