"""Why work runs as plain PyTorch, and what the user can do about it. The runtime has these as `reasons::kAlone` etc."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple


class Reason(NamedTuple):
    text: str
    remedy: str

    def format(self, *details: object) -> Reason:
        """Fills each `{}` of the text."""
        return self._replace(text=self.text.format(*details))

    def after(self, prefix: str) -> Reason:
        return self._replace(text=prefix + self.text)

    def __str__(self) -> str:
        return self.text


# The installation

BUILD_FAILED = Reason("{}", "run `python -m foreach_backend info`")
FAILED_PROBE = BUILD_FAILED._replace(text="{} is off, because torch {} fails its probe ({})")
FAILED_CHECK = Reason(
    "the kernel {} failed its check on {} ({}); please report this message, with what the program prints under "
    "FOREACH_BACKEND_PRINT_SOURCE=1",
    "report the warning, as this is a fault of foreach_backend or of the GPU",
)
NEW_IN_CAPTURE = Reason("its kernel is new, and cannot be checked while a graph is captured", "run a step before that")
NO_ROOM_TO_CHECK = Reason("memory is too short to check its kernel", "free a few MB on the device")
ON_A_SIDE_STREAM = Reason("side streams have not passed their probe on this GPU", "use the default stream")
UNPROVEN_BATCHING = Reason("batched products have not passed their probe on this GPU", "report the probe's warning")
DISABLED = Reason("FOREACH_BACKEND_DISABLE is set", "unset that variable")
SHUTTING_DOWN = Reason("Python is shutting down", "run this code before the program ends")
INTERRUPTED = Reason("planning was interrupted", "nothing, as the next step plans again")
PLAN_DOES_NOT_FIT = Reason("a plan does not fit the ops that it was made for", "please report this loop as a fault")
TOO_MANY_NATIVE_FUNCTIONS = Reason(
    "the loaded extensions have too many functions to guard", "load fewer of them, or compile the loop"
)
UNSUPPORTED_DEVICE = Reason("{} devices are not supported", "nothing, as only CPU and CUDA tensors fuse")

# One call

unsupported = partial(Reason, remedy="write the call in a form that docs/ops.md lists")
UNSUPPORTED_SPELLING = unsupported("this form of it is not supported")
UNSUPPORTED_ARGUMENT = unsupported("an argument is of a type that kernels do not take")
UNSUPPORTED_TENSOR = unsupported("an operand is not a dense CPU or CUDA tensor")
UNSUPPORTED_STACK = unsupported("its tensors differ in dtype, or cannot be copied into place by a kernel")
LONG_SLICE = Reason("its slices are too long for one kernel", "nothing, as the work around it still batches")
UNEVEN_LIST = unsupported("its list mixes dtypes or devices, or has a tensor with gaps")
TOO_MANY_DIMENSIONS = unsupported("an operand has too many dimensions")
NUMBER_OUT_OF_RANGE = unsupported("a number is outside the range of its dtype")
TOO_FEW_ELEMENTS = unsupported("it has too few elements")
SOURCE_OF_OTHER_SIZE = unsupported("its source does not have the size of its index")
DESTINATION_OF_OTHER_SIZE = unsupported("the written tensor does not have the result's size")
CHANGING_OPTION = Reason("one of its options changes from call to call", "give a constant, or use `fuse()`")
MOVES_DATA = Reason("it moves data between devices", "move the tensors before the loop")
STRIDED_SUBSCRIPT = Reason("it subscripts a tensor that is not contiguous", "use `index_select` or `index_copy_`")
DETERMINISTIC = Reason("it must be deterministic", "nothing, while deterministic algorithms are switched on")
NEEDS_GRAD = Reason("it needs gradients", "put the loop under `torch.no_grad()`, or compile it")
LARGE_PRODUCT = Reason(
    "batching gains nothing at this size", "nothing, as a product of this size keeps the device busy by itself"
)
FULL_PRECISION_PRODUCT = Reason(
    "a batched product would ignore that reductions in half precision are switched off",
    "nothing, while they are switched off",
)
RANDOM_IN_ORDER = Reason("the CPU draws random numbers in order", "nothing, as the work around them still batches")
SHARED_MEMORY = Reason(
    "its memory may be shared with NumPy, DLPack or another process", "clone the tensor, or compile the loop"
)
OVERRIDDEN = Reason(
    "it may reach a kernel that was registered over `{}`", "nothing, unless that kernel can be removed for the step"
)

_other_op = partial(Reason, remedy="use ops from docs/ops.md, or give this op a loop of its own")
NO_FUSED_FORM = _other_op("it has no fused form")
OPAQUE = NO_FUSED_FORM._replace(remedy="nothing, as the work around it still batches")
MAY_RAISE = Reason(
    "it may raise because of its values, and must do so at its line",
    "pass `independent=True` or use `foreach_map`, which batch it; or call its `_ex` form",
)
NOT_ATEN = _other_op("it is not an ATen op")

_mode = partial(Reason, remedy="move the loop out of the mode, or unwrap the tensors")
INTERCEPTED = _mode("a dispatch mode, a transform or a tensor subclass handles it")
AUTOCAST = _mode("autocast or another mode changes its dtype")

_overlap = partial(Reason, remedy="clone the operand")
OVERLAPS_ITSELF = _overlap("the written tensor overlaps itself")
OVERLAPS_OPERAND = _overlap("the written tensor overlaps an operand")

# PyTorch is likely to raise for these, and its error should come from the user's line.
_invalid = partial(Reason, remedy="correct the call")
REFUSED = _invalid("PyTorch refuses it")
REFUSED_WITH = _invalid("PyTorch refuses it: {}")
BAD_DIMENSION = _invalid("a dimension is invalid")
BAD_SIZES = _invalid("the sizes do not match")
BAD_BROADCAST = _invalid("the sizes do not broadcast")
BAD_INDEX = _invalid("an index is out of range")
EMPTY_INDEXED = _invalid("it indexes an empty tensor")
ZERO_DIVISOR = _invalid("it divides by zero")
SMALL_STORAGE = _invalid("a tensor is larger than its storage")
INFERENCE_TENSOR = _invalid("it writes an inference tensor")

# A block

ALONE = Reason(
    "no other tensor had the same chain of ops pending",
    "nothing, unless other tensors get the same ops in another call: then make the two calls one",
)
FORCED_ALONE = ALONE._replace(
    remedy="split the loop at this line: do the ops before it for all tensors first, and the rest in a second loop"
)
EARLY = Reason(
    "a value was needed while work was pending",
    "move this line behind the loops that follow it, so that they share launches; nothing, if none does",
)
# These remedies take the place of another where the line is known to branch, or to lie in torch.optim.
DECIDE_IN_A_TENSOR = "keep the decision in a tensor, with `torch.where` or `clamp`"
FUSE_THE_OPTIMIZER = "give the optimizer itself to `fuse`, with `independent=True`"
MEND_THE_FALLBACK = "mend what made the call fall back"
INSIDE_AN_OPTIMIZER = "nothing, as this happens inside torch.optim"

# Notes, which count no ops

NOTHING_RAN = Reason(
    "no op was recorded, and `fuse(optimizer)` covers only `step`",
    "fuse the function that does the work, as in `optimizer.first_step = fuse(optimizer.first_step)`",
)
NATIVE_CALLEE = Reason("an extension's native code ran, whose work is not counted here", "nothing, as it runs as it is")
COMPILED_CALLEE = Reason(
    "a compiled function ran, whose ops share no launch with other calls' and may be missing here",
    "take `torch.compile` off that function, if it is called for each tensor",
)
LAUNCH_PER_TENSOR = Reason(
    "one compiled graph ran {} times, on one tensor's work each",
    "use `fuse` in place of `torch.compile`, or compile the whole loop with `fullgraph=True`",
)

# Running Python once per shape

_random = partial(
    Reason, remedy="draw with `torch.rand_like` or its kin, once for each tensor, in the order of the list"
)
RANDOM = _random("it draws random numbers without PyTorch")
RANDOM_FROM_VALUES = _random("its numbers depend on a tensor's values")
DRAWS_FOR_NO_ROW = _random("it draws random numbers that belong to no parameter")
MAKES_GENERATOR = _random("it makes a generator of its own")
OUT_OF_ORDER = _random("it does not go over its parameters from the first to the last, and their order matters")
RAISED = Reason("it raised {}: {}", "nothing, if the plain run raises this too")
SOLVER_FAILS = Reason("a factorisation or an index fails for some parameter", "nothing, if the plain run raises too")
FEW_ALIKE = Reason(
    "few parameters are alike in shape, group and state", "remove `independent=True`, which gains nothing here"
)

# Users never see these three: the rows are sorted into more classes, and the code runs again.
READS_SIZE = Reason("it needs a size that differs between parameters", "nothing")
NEEDS_RANK = Reason("it needs a rank that may differ between parameters", "nothing")
TELLS_GROUPS_APART = Reason("it could tell its groups apart", "nothing")

KEEP_IN_A_TENSOR = "keep the value in a tensor, and read it after the call if Python needs it"
_host = partial(Reason, remedy=KEEP_IN_A_TENSOR)
READS_TO_HOST = _host("it reads a tensor to the host in another way than as one real number")
READS_RAW_MEMORY = _host("it reaches memory or a stream without an op, as `tolist`, `numpy` and `data_ptr` do")
NEEDS_REAL_NUMBER = _host("it needs the value of a number that differs between parameters")
NUMBER_WOULD_RAISE = _host("for some parameter a number is out of the range of an operation on it")
ASKS_TYPE = Reason("it reads numbers to the host, and uses `type`", "use `isinstance`")
WRONG_GUESS = Reason("its parameters take too many different branches", DECIDE_IN_A_TENSOR)
BRANCHES_ON_DRAW = _host("it needs a number that depends on a random draw")
INDEXES_ON_A_GUESS = Reason("it branches on what it has gathered by an index, after another branch", DECIDE_IN_A_TENSOR)
UNCHECKED_DIVISOR = Reason("it divides integers by a tensor, whose values must be checked", "divide by a number")

_joins = partial(Reason, remedy="move the work that joins tensors out of the step, or remove `independent=True`")
JOINS_ROWS = _joins("one op takes tensors of several parameters")
CHANGES_TERM = _joins("it overwrites a term of a total before it uses the total")
READS_PARTIAL_TOTAL = _joins("it reads a total for each parameter")
MEASURES_STACK = _joins("it asks for the size of a stack over the parameters")
MIXES_LIST = _joins("a foreach op mixes the parameters' tensors with others")
GIVES_TO_SEVERAL_ROWS = _joins("it gives one tensor to several parameters")
USES_POSITION = _joins("it uses a parameter's position in its group")
USES_ALL_STATE = _joins("it goes through the state of all parameters")
COUNTS_STATE = _joins("it counts the parameters that have state")
BROKEN_PROMISE = _joins("a parameter's step depends on its position, or on the others")

_own_row = partial(
    Reason, remedy="keep what belongs to one parameter in `state[p]`, or pass it to foreach_map in a list"
)
USES_IDENTITY = _own_row("it takes the `id` or the `hash` of a parameter or its state")
COMPARES_IDENTITY = _own_row("it may compare a parameter or its state with a captured one, by `is` or in a lookup")
USES_ATTRIBUTE = _own_row("it uses the attribute `{}` that is set on a tensor")
SETS_ATTRIBUTE = _own_row("it sets an attribute, a hook or `requires_grad` on a parameter or its state")
GIVES_ATTRIBUTE = _own_row("it gives a new tensor an attribute, a hook or a gradient")
USES_NAMES = _own_row("it uses `param_names`, which has an entry for each parameter")
REACHES_LIST = _own_row("it can reach an object of type {}, which may have an entry for each parameter")
FOREIGN_STATE = _own_row("it looks up the state of a tensor that it did not get from a group")
KEEPS_PARAMETER = _own_row("it keeps a parameter or its state in another place")

_effect = partial(Reason, remedy="return a value for each parameter, and combine them afterwards")
WRITES_SHARED = _effect("it writes a shared tensor")
CHANGES_STATE = _effect("it changes state that belongs to no one parameter")
CHANGES_VARIABLE = _effect("it changes {}, which belongs to no one parameter")
KEEPS_NUMBER = _effect("it keeps a number of one parameter outside that parameter's state")
KEEPS_TENSOR = _effect("it keeps a tensor of one parameter outside that parameter's state")
EDITS_OVERLAP = _effect("it changes a container or rebinds a tensor that other parameters share")
ROWS_OVERLAP = _effect("a tensor that it writes overlaps a shared tensor, or too many other parameters")

# A row holds, or the function gives, what cannot be made again for another row.
_plain = partial(Reason, remedy="use only dense tensors, numbers, strings, and containers and plain objects of those")
HOLDS_OBJECT = _plain("its parameters or state hold an object of type {}")
HOLDS_KEY = _plain("its parameters or state hold a dict with a key of type {}")
HOLDS_ODD_TENSOR = _plain("its parameters or state hold a tensor that is not a dense CPU or CUDA one")
HOLDS_ODD_KEYS = _plain("its parameters or state hold a tensor with unusual dispatch keys")
HOLDS_ODD_ATTRIBUTE = _plain("a tensor has an attribute whose name is no string")
USES_ODD_TENSOR = _plain("it uses a tensor that is not a dense CPU or CUDA one")
GIVES_OBJECT = _plain("it gives an object of type {}")
GIVES_KEY = _plain("it gives a dict with a key of type {}")
GIVES_ODD_TENSOR = _plain("it gives a tensor that is not a dense CPU or CUDA one")
ODD_GROUP = _plain("a parameter group is of type {}")
ODD_STATE = _plain("its state is of type {}")

_smaller = partial(Reason, remedy="give each parameter only the tensors that it needs")
ROW_TOO_LARGE = _smaller("one parameter comes with more than {} tensors and containers")
ROW_TOO_DEEP = _smaller("a parameter's state is nested too deeply")

_copy = partial(Reason, remedy="use a copy")
GIVES_HELD_CONTAINER = _copy("it gives a container that is also held elsewhere")
GIVES_SHARED_VIEW = _copy("it gives a view of a shared tensor")
GIVES_ODD_VIEW = _copy("it gives a view of a parameter or its state that cannot be made again")
BINDS_SHARED = _copy("it binds a parameter or its state to shared memory")
MIXED_OVERLAP = _copy("its parameters or state hold overlapping tensors whose elements differ in size")
MISALIGNED_ROW = _copy("a tensor is not aligned for a view as a wider dtype")

unwatched = partial(Reason, remedy="use that object outside the call, and pass plain values")
REACHES_ANYTHING = unwatched("it can reach an object of type {}, which can reach any variable")
REACHES_OPAQUE = unwatched("it can reach an object of type {}, whose state cannot be watched")
REACHES_NEW_SLOTS = unwatched("it can reach an object of type {}, whose slots have changed")
REACHES_LARGE = unwatched("it can reach an object of type {}, which is too large to watch")
REACHES_TOO_MUCH = unwatched("it can reach too much to watch for so many kinds of parameter")
RUNS_UNKNOWN_CODE = unwatched("it runs `{}`, whose variables cannot be watched")
UNREADABLE_CODE = unwatched("what `{}` can reach cannot be worked out")
REFLECTS = unwatched("`{}` uses `{}`, whose effects cannot be watched")
CALLS_TOO_DEEP = unwatched("its calls nest too deeply to be watched")
UNSTEADY = unwatched("it does different things when it is tried twice, so it cannot be checked")

side_effect = partial(Reason, remedy="do that before or after the call")
IMPORTS = side_effect("it imports a module for the first time")
CHANGES_MODE = side_effect("it leaves one of torch's modes changed")
CALLS_UNRECORDED = side_effect("it calls code that is not recorded")
CALLS_NATIVE_CODE = side_effect("it calls native code that can reach tensors' memory")
HANDS_OFF = side_effect("it signals another thread, or waits for one")
NEEDS_FLUSH = side_effect("it needs all earlier work to have run")
CHANGES_GROUPS = side_effect("it replaces its groups, its parameters or its state")
CHANGES_PARAMETERS = side_effect("it changes a group's list of parameters")

_self = partial(Reason, remedy="reach the optimizer only through `self`")
REACHES_OPTIMIZER = _self("it reaches its optimizer, a group or the state by another way than through `self`")
KEEPS_OPTIMIZER = _self("it keeps its optimizer, a group or the state in another place")

_closure = partial(Reason, remedy="call the closure yourself, and then `step()` without arguments")
ODD_ARGUMENTS = _closure("it was given more than a closure")
LATE_CLOSURE = _closure("calling the closure is not the first thing that it does")
USES_STATE_EARLY = _closure("it uses parameters or state before it calls the closure")
REPEATS_CLOSURE = _closure("it calls the closure more than once")
CLOSURE_RAISED = _closure("its closure raised an error")

_memory = partial(Reason, remedy="update the tensors in place, or raise FOREACH_BACKEND_MEMORY_MB")
COMMIT_TOO_LARGE = _memory("it makes or replaces more tensors at once than the memory allowance has room for")
AUDIT_TOO_LARGE = _memory("checking the promise for so many tensors needs more than the memory allowance")

_surroundings = partial(Reason, remedy="use plain `fuse()` here")
DEBUGGER = _surroundings("a debugger or another tool has taken over how Python runs")
BREAKPOINT = Reason("a debugger may stop in it, and must show real values", "nothing, once the debugger has left")
IN_COMPILED_CODE = _surroundings("it was called from a compiled function")
CAPTURING = _surroundings("a CUDA graph is being captured")
WRAPPED_STEP = _surroundings("other code has wrapped its step")
INNER_HOOKS = _surroundings("an inner step runs hooks")
INNER_GLOBAL_HOOKS = _surroundings("an inner step may run hooks")
NOT_STOCK = Reason(
    "its step runs code that is not torch's", "pass `independent=True`, if that code treats like parameters alike"
)
HIDDEN_THREADS = _surroundings("this build of Python does not show when other threads run")
UNCOPYABLE = _surroundings("its class has slots or a finalizer, and other threads are running")

# Sharded steps

_local = partial(Reason, remedy="do that on `to_local()` of the tensor")
RANDOM_SHARDS = _local("DTensor draws random numbers in a way of its own")
MASKS_SHARDS = Reason("it indexes a DTensor along a sharded dimension", "index its `full_tensor()`")
REBINDS_DTENSOR = Reason("it rebinds or reshapes a DTensor that it was given", "write to it in place, as with `copy_`")
ODD_PLACEMENT = Reason("a DTensor has a placement of an unknown kind", "redistribute it before the call")
READS_COLLECTIVE = _host("it needs a number on the host that depends on a collective")
COLLECTIVE = Reason(
    "it is a collective", "use `independent=True` or `foreach_map` on all ranks, which batch collectives"
)
OTHER_COLLECTIVE = Reason("it is a collective that cannot be batched", "stack the tensors, and communicate once")
SENDS_SHARED = side_effect("it communicates a tensor that belongs to no one parameter")
DRAWS_AND_COMMUNICATES = side_effect("it draws random numbers beside its collectives")
UNPROMISED_COLLECTIVES = Reason("it has collectives", "pass `independent=True` to `fuse` on all ranks")
NO_GRID = Reason("its process groups are not the dimensions of one grid of ranks", "give each mesh a call of its own")
LOST_VOTE = Reason("another rank runs plainly", "read the other ranks' reports")
_alike = partial(Reason, remedy="give all ranks the same ops and numbers between a gather and its shards")
RANKS_WORK_APART = _alike("every rank worked on every matrix, since their ops or numbers differ")
RANKS_FACTORISE_APART = _alike("the ranks factorise different values after a collective")
FACTORISES_COLLECTIVE = Reason(
    "it factorises a matrix that depends on a collective, and that may differ between ranks",
    "keep the state that it factorises in DTensors, sharded or replicated; or call the `_ex` form",
)
RANKS_DIFFER = Reason(
    "the ranks' collectives differ in kind or order", "give each mesh, and each branch, a call of its own"
)
