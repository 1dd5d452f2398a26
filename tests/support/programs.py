"""Statements and inputs from which random programs are drawn."""

import os
from contextlib import suppress

import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st

import foreach_backend as fb

EXAMPLES = int(os.environ.get("RANDOM_PROGRAMS", 20))
SEED = int(os.environ.get("RANDOM_SEED", 1))


def seeded(test):
    options = {
        "deadline": None,
        "database": None,
        "suppress_health_check": list(HealthCheck),
        "phases": [Phase.generate],
    }
    return seed(SEED)(settings(max_examples=EXAMPLES, **options)(test))


def _low(x):
    return x.min() if x.numel() else x.new_ones(())


def _backwards(x, dim=0):
    return torch.arange(x.size(dim) - 1, -1, -1, device=x.device)


def _blocks(x):
    size = next(size for size in (5, 4, 1) if x.numel() % size == 0)
    blocks = x.reshape(x.numel() // size, size)
    return (blocks - blocks.amax(1, keepdim=True)).contiguous()


def _row_state(a, b):
    if not (b.numel() and b.dim()):
        return a
    peaks = b.amax(-1, keepdim=True)
    result = a + peaks
    peaks.mul_(2).sub_(b.amin(-1, keepdim=True))
    return result * peaks


def _product(a, b):
    """Of small whole numbers, which every order of summing gives alike."""
    if a.dim() != 2 or b.dim() != 2:
        return a
    x, y = ((own > 0).float() for own in (a, b))
    return ((x @ y.T) @ x).to(a.dtype)


def _product_in_buffers(a, b):
    if a.dim() != 2 or b.dim() != 2 or a.shape != b.shape:
        return a
    x, y = ((own > 0).float() for own in (a, b))
    square, other = x.new_empty(len(x), len(x)), torch.empty_like(x)
    torch.addmm(square, x, y.T, beta=0, out=square)
    seen = other[:1] if a.size(0) % 2 else x[:1]  # a view must see the write
    torch.addmm(y, square, x, alpha=2, out=other)
    return (other.addmm_(square, y) + seen).to(a.dtype)


def _solved(a, b):
    """With ones on the diagonal and below it, every step of the factorisation and of the solve is exact."""
    if b.dim() != 2 or not b.numel() or len(b) > 12:
        return a
    signs = (b > 0).double()
    lower = signs[:, :1].expand(-1, len(b)).tril(-1) + torch.eye(len(b), device=b.device)
    return torch.cholesky_solve(signs, torch.linalg.cholesky(lower @ lower.T)).round().to(b.dtype)


def _chain(a, b, count):
    """A running total within one iteration, of 0-dim terms."""
    low = _low(b)
    return a + sum(low * k for k in range(1, count + 1)).to(a.dtype)


def _chain_in_place(a, b):
    total, terms = _low(a).clone(), [(_low(b) + k).to(a.dtype) for k in range(6)]
    for term in terms:
        total += term
    return a + total


def _wide(a, b):
    """Such a chain as foreach calls, which a block records as wide ops."""
    total, terms = [_low(a).float() + 0, _low(b).float() + 0], [_low(b).float() * 2, _low(a).float() * 3]
    for term in [torch._foreach_mul(terms, k) for k in range(5)]:
        total = torch._foreach_maximum(total, term)
    return a + (total[0] - total[1]).to(a.dtype)


# Each takes the registers it names, and the loop's shared state.
STATEMENTS = {
    "add": lambda a, b, s: a + b,
    "sub": lambda a, b, s: torch.sub(a, b, alpha=2),
    "mul": lambda a, b, s: a * b,
    "scale": lambda a, b, s: a * 0.3,
    "div": lambda a, b, s: a / (b.abs() + 1),
    "neg": lambda a, b, s: 1 - a,
    "max": lambda a, b, s: torch.maximum(a, b),
    "where": lambda a, b, s: torch.where(a > b, a, b + 1),
    "clone": lambda a, b, s: a.clone(),
    "cast": lambda a, b, s: a.to(torch.bfloat16).to(a.dtype),
    "add_": lambda a, b, s: a.add_(b),
    "mul_": lambda a, b, s: a.mul_(3),
    "clamp_": lambda a, b, s: a.clamp_(-9, 9),
    "copy_": lambda a, b, s: a.copy_(b),
    "fill_": lambda a, b, s: a.fill_(2),
    "out": lambda a, b, s: torch.mul(b, 2, out=a),
    "data": lambda a, b, s: a.data.sub_(b.detach()),
    "foreach_": lambda a, b, s: _add_to_both(a, b),
    "foreach": lambda a, b, s: torch._foreach_mul([a, b], [b, b])[0],
    "reduce": lambda a, b, s: a - _low(b),
    "scalar": lambda a, b, s: _low(a) * 2,
    "chain": lambda a, b, s: _chain(a, b, 5),
    "long chain": lambda a, b, s: _chain(a, b, 50),
    "chain_": lambda a, b, s: _chain_in_place(a, b),
    "wide": lambda a, b, s: _wide(a, b),
    "rows": lambda a, b, s: a + b.amax(-1, keepdim=True) if b.numel() and b.dim() else a,
    "columns": lambda a, b, s: a - b.amin(0) if b.numel() and b.dim() else a,
    "unsqueezed": lambda a, b, s: a * (b.amax(-1) + 1).unsqueeze(-1) if b.numel() and b.dim() else a,
    "crossed": lambda a, b, s: a + b.amax(-1) if b.numel() and b.dim() == 2 and b.size(0) == b.size(1) else a,
    "counted": lambda a, b, s: a + (b > 0).sum(tuple(range(1, b.dim())), keepdim=True) if b.dim() > 1 else a,
    "row_state": lambda a, b, s: _row_state(a, b),
    "blocks": lambda a, b, s: _blocks(a * 2).view_as(a) + b,
    "flattened": lambda a, b, s: (a.flatten() * b.reshape(-1)).view(a.shape),
    "flat_": lambda a, b, s: (a.view(-1).add_(1) if a.is_contiguous() else a, a)[1],
    "expanded": lambda a, b, s: (a[:1] + 1).expand_as(a) * b if a.numel() and a.dim() else a,
    "turned": lambda a, b, s: a + (b * 2).t() if a.dim() == b.dim() == 2 and a.size(0) == a.size(1) else a,
    "select": lambda a, b, s: b.index_select(0, _backwards(b)) + a if b.dim() else a,
    "gather": lambda a, b, s: b.gather(-1, _backwards(b, -1).expand_as(b)) if b.dim() else a,
    "scatter_": lambda a, b, s: a.scatter_(-1, _backwards(a, -1).expand_as(a), b.to(a.dtype) * 2) if a.dim() else a,
    "index_copy_": lambda a, b, s: a.index_copy_(0, _backwards(a), b.to(a.dtype) + 1) if a.dim() else a,
    "product": lambda a, b, s: _product(a, b),
    "buffers": lambda a, b, s: _product_in_buffers(a, b),
    "solved": lambda a, b, s: _solved(a, b),
    "ordered": lambda a, b, s: (
        b.index_select(0, b.flatten(1).amax(1).argsort(stable=True)) if b.dim() > 1 and b.numel() else a
    ),
    "cat": lambda a, b, s: torch.cat([a.flatten(), b.flatten().to(a.dtype)])[a.numel() :].view(b.shape),
    "like": lambda a, b, s: a + torch.randint_like(b, 3),
    "uniform_": lambda a, b, s: a.uniform_() if a.is_floating_point() else a.random_(5),
    "shared": lambda a, b, s: a * s["scale"],
    "step": lambda a, b, s: (s["scale"].add_(1), a)[1],
    "total": lambda a, b, s: (s.update(total=s["total"] + _low(a).float()), a)[1],
    "collect": lambda a, b, s: (s["items"].append(_low(a).float()), a)[1],
    "keep": lambda a, b, s: (s["kept"].append(a), b)[1],
    "transposed": lambda a, b, s: a.transpose(0, -1).mul(2).transpose(0, -1),
    "slice_": lambda a, b, s: (a[..., ::2].add_(1) if a.dim() else a, a)[1],
    "flip": lambda a, b, s: a.flip(0) if a.dim() else a,
    "sort": lambda a, b, s: b.sort(-1).values + a,
    "cumsum_": lambda a, b, s: a.cumsum_(0) if a.dtype is torch.int32 else a.cumsum(0).to(a.dtype),
    "ranks": lambda a, b, s: a + b.sort(stable=True).indices,
    "peak": lambda a, b, s: a - b.max(0).values + b.min(-1, keepdim=True).indices if b.numel() and b.dim() else a,
    "ends": lambda a, b, s: a * b.aminmax().max + (b > 0).count_nonzero() if b.numel() else a,
    "stack": lambda a, b, s: torch.stack([a, b.to(a.dtype).expand_as(a), a * 2]).amax(0),
    "votes": lambda a, b, s: torch.stack([(a > k).to(a.dtype) for k in range(9)]).sum(0).to(a.dtype) + b,
    "random": lambda a, b, s: a + (torch.rand(a.shape, device=a.device) * 4).to(a.dtype),
}
READS = {
    "tolist": lambda a, b, s: (s["kept"].append(a.double().tolist()), a)[1],
    "item": lambda a, b, s: (s["kept"].append(float(_low(a))), a)[1],
    "numpy": lambda a, b, s: (s["kept"].append(a.float().cpu().numpy().tolist()), a)[1],
    "flush": lambda a, b, s: (fb.flush(), a)[1],
    "caught": lambda a, b, s: _caught(a),
    "raise": lambda a, b, s: a.add_(1)[7, 7, 7, 7, 7, 7] if len(s["kept"]) > 1 else a,
}
LAYOUTS = {
    "plain": lambda x: x,
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "reversed": lambda x: (
        x.permute(*reversed(range(x.dim())), *()).contiguous().permute(*reversed(range(x.dim()))) if x.dim() else x
    ),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
}
SHAPES = [(5,), (3, 4), (4, 4), (4, 4), (4, 1), (1, 5), (0, 3), (2, 3, 1, 5), (), (), (0,), (1,), (67, 65)]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float64, torch.int32]
REGISTERS = 4


def _add_to_both(a, b):
    # On CUDA, ATen's own kernel races on items that share memory.
    for items in ([(a, 1)], [(b, 2)]) if a.is_cuda else ([(a, 1), (b, 2)],):
        torch._foreach_add_(*map(list, zip(*items)))
    return a


def _caught(a):
    with suppress(RuntimeError):
        a.mul_(2).add_(a.new_ones(2, 3, 5, 7, 11))
    return a


def programs(statements):
    register = st.integers(0, REGISTERS - 1)
    statement = st.tuples(st.sampled_from(sorted(statements)), register, register, register)
    return st.lists(st.lists(statement, min_size=3, max_size=8), min_size=1, max_size=2)


@st.composite
def inputs(draw):
    """Per iteration: a shape, a dtype, and for each of three tensors a layout or another tensor to alias."""
    dtypes = draw(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=2))
    shapes = draw(st.lists(st.sampled_from(SHAPES), min_size=1, max_size=3))
    source = st.sampled_from([*["plain"] * 8, *LAYOUTS, "same", "earlier", "shifted"])
    row = st.tuples(st.sampled_from(shapes), st.sampled_from(dtypes), st.tuples(source, source, source))
    return draw(st.lists(row, min_size=3, max_size=7))


def build(rows, device):
    torch.manual_seed(0)
    made, seen, buffers = [], {}, {}
    for shape, dtype, sources in rows:
        row = []
        for source in sources:
            fresh = (torch.randn(shape) * 4).to(device, dtype)
            if source == "shifted":  # overlaps the last one of its kind by half
                buffer, count = buffers.get((shape, dtype)) or (torch.randn(fresh.numel() * 12).to(device, dtype), 0)
                buffers[shape, dtype] = buffer, count + 1
                fresh = buffer[count * fresh.numel() // 2 :][: fresh.numel()].view(shape)
            elif source in ("same", "earlier"):
                fresh = (row[-1:] if source == "same" else seen.get((shape, dtype), [])[:1]) or [fresh]
                fresh = fresh[0].detach()
            else:
                fresh = LAYOUTS[source](fresh)
            row.append(fresh)
        seen.setdefault((shape, dtype), []).extend(row)
        made.append(row)
    return made, torch.tensor(2, device=device), torch.zeros((), device=device)


def interpret(loops, rows, scale, total, kept):
    state = {"scale": scale, "total": total, "items": [], "kept": kept}
    registers = [[*row, row[0]] for row in rows]
    for loop in loops:
        for own in registers:
            for statement, a, b, result in loop:
                own[result] = statement(own[a], own[b], state)
    return [own[3] for own in registers], state["total"], torch.stack(state["items"]) if state["items"] else None
