"""A call of each reduction, over whole tensors and along axes."""

import math

import torch

MATRICES = [(96, 32), (3, 320), (7, 5), (1, 64), (64, 1), (1, 1), (2, 4500), (2100, 3), (40, 2100)]
ALONG_AXES = {
    "sum": torch.sum,
    "mean": torch.mean,
    "norm": lambda x, **options: torch.linalg.vector_norm(x, **options),
    "cubic norm": lambda x, **options: torch.linalg.vector_norm(x, 3, **options),
    "amax": torch.amax,
    "amin": torch.amin,
    "var": lambda x, **options: torch.var(x, correction=0, **options),
    "any": lambda x, **options: torch.any(x > 5, **options),
    "all": lambda x, **options: torch.all(x > -5, **options),
}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "linalg_vector_norm": lambda x: (x.norm(), x.norm(1), torch.linalg.vector_norm(x, math.inf), torch.linalg.norm(x)),
    "max": torch.max,
    "min": torch.min,
    "amax": torch.amax,
    "amin": torch.amin,
    "var": lambda x: (x.var(), x.var(False), x.var(correction=0)),
    "std": torch.std,
    "any": lambda x: (x > 9).any(),
    "all": lambda x: x.isfinite().all(),
    "count_nonzero": lambda x: (x > 0).count_nonzero(),
    "dot": lambda x: x.dot(x),
    "powsum": lambda x: torch._foreach_powsum([x], 2) if hasattr(torch, "_foreach_powsum") else x.sum(),
}


def reduce_all(xs):
    results = []
    for x in xs:
        for reduction in REDUCTIONS.values():
            x = x.clone()  # links the calls into few kernels
            results.append(reduction(x))
    return results
