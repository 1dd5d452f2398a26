"""The kernels that code other than torch's has registered over ATen's operators."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

# The keys that a call on dense tensors passes, once it is past autocast.
_KERNEL = re.compile(
    r"^(?:(?:Autograd)?(?:CPU|CUDA)?|Composite\w+Autograd(?:NonFunctional)?|ADInplaceOrView|BackendSelect)"
    r"(?:\[alias\])?(?: \(inactive\))?: (.*?) ::",
    re.MULTILINE,
)
# The dispatcher knows the file that has registered each kernel. Torch has some Python kernels of its own, and its
# helpers in `torch.library` register the user's.
_OWN_FILE = re.compile(
    r"[ /](?:aten/src/ATen|torch/csrc/(?:autograd|jit))/"
    rf"|{re.escape(os.path.dirname(torch.__file__))}/(?!library\.py|_library/)"
)


def overridden_operators() -> Iterator[str]:
    """Their names, without a namespace or an overload. This takes about a tenth of a second."""
    for name in torch._C._dispatch_get_all_op_names():
        origins = _KERNEL.findall(torch._C._dispatch_dump(name)) if name.startswith("aten::") else ()
        if not all(map(_OWN_FILE.search, origins)):
            yield name.removeprefix("aten::").partition(".")[0]


def watch(before: Callable[[], None], after: Callable[[], object]) -> None:
    """Calls back before Python registers a kernel, and after it has registered or removed one."""

    def watched(method: Callable[..., Any], registers: bool) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if registers:
                before()
            try:
                return method(*args, **kwargs)
            finally:
                after()

        return call

    library: Any = torch._C._DispatchModule
    library.impl, library.reset = watched(library.impl, True), watched(library.reset, False)
