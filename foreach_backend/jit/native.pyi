"""The types of the native runtime, which `runtime.load()` gives. The C++ that binds each name documents it.

That module is built on first use and has no importable name, so `Runtime` describes it, and this file has no source.
"""

from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

from torch import Generator, Tensor, device, dtype

from ..reasons import Reason

_Site = tuple[CodeType | None, int, int, bool]  # the arguments of `Line.at`
_Function = Callable[..., Any]

class Event:
    kind: str
    thread: int
    kernel: int
    op: str
    reason: tuple[str, str]
    site: _Site
    cause: _Site
    calls: int
    tensors: int
    ops: int
    bytes: int
    nanoseconds: int

class Paths: ...

class Waves:
    shares: list[int]
    are_several: bool

class CollectivePlan:
    digest: int
    waves: Waves
    shared_digest: int
    shared_waves: Waves
    has_trial: bool
    can_keep_trial: bool

class Record:
    process_groups: list[tuple[str, device]]
    collective_plan: CollectivePlan | None  # None if there are no collectives
    def verify(self) -> None: ...
    def fingerprints(self) -> list[set[int]]: ...
    def treats_classes_alike(self) -> bool: ...
    def coverage(self) -> tuple[int, dict[int, int], list[int], set[int]]: ...
    def order(self) -> int: ...
    def has_room_for_an_audit(self) -> bool: ...

class Recording:
    record: Record | None  # None if the user's code has raised, or the speculation has failed
    reason: tuple[str, str] | None
    site: _Site
    changes: list[Any]
    guessed_wrong: bool
    paths: Paths | None
    wanted_attribute: str | None
    has_lone_stack: bool
    lacks_room: bool
    reached_an_original: bool
    changes_counters: bool
    owned_and_shared: tuple[int, int]
    def take_error(self) -> BaseException | None: ...
    def swap_counters(self) -> None: ...
    def identify(self, tensor: Tensor, /) -> int | None: ...
    def try_shared_work(self, agreement: object, /) -> bool: ...
    def commit(self, finish: _Function | None, agreement: object, /) -> list[Any]: ...

class Runtime:
    __file__: str
    read_reasons: Callable[[object], None]

    # Running once per shape.
    class Rows:
        def __init__(
            self, columns: list[Any], sizes: list[int] | None, tags: tuple[str, ...], lazy: bool, only_torch: bool, /
        ) -> None: ...
        group_kinds: list[tuple[list[int], set[Any]]]
        merges_shapes: bool
        merges_groups: bool
        def sort(self, shapes: int, groups: int, lone: bool, paths: Paths | None, dicts: list[Any], /) -> None: ...
        def has_enough_alike(self) -> bool: ...

    class StepRoom:
        def __init__(self, groups: object, /) -> None: ...
        def __enter__(self) -> None: ...
        def __exit__(self, *exception: object) -> None: ...

    class SignalHold:
        def __enter__(self) -> None: ...
        def __exit__(self, *exception: object) -> None: ...

    record_function: Callable[[Rows, _Function, dict[str, Any]], Recording]
    record_step: Callable[[Rows, _Function, list[Any], list[Any], list[Any], Recording | None], Recording]
    run_watched: Callable[[_Function, list[Any], _Function], tuple[Any, ...]]
    read_table: Callable[[dict[Any, Any], list[Any]], tuple[list[Any], dict[Any, Any]]]
    address: Callable[[object], int]
    in_speculation: Callable[[], bool]
    fail_speculation: Callable[[Reason], None]
    want_attribute: Callable[[str], None]
    has_lazy_numbers: Callable[[], bool]
    is_uniform: Callable[[Tensor], bool]
    require: Callable[[Tensor, float, float, bool, bool], None]
    prepare_speculation: Callable[[object, type, type, object], None]
    chains: Callable[[], Any]
    name_contents: Callable[[Tensor], str | None]
    note_process_group: Callable[[str, Tensor], None]
    has_process_group: Callable[[str], bool]
    add_to_chain_digest: Callable[[Tensor, str], int]
    call_with_optional_collectives: Callable[[_Function], Any]
    call_unrecorded: Callable[[_Function], Any]
    begin_group_loop: Callable[[list[Any], list[Any]], None]
    end_group_turn: Callable[[bool], None]
    prepare_numbers: Callable[[type, type, type], None]
    prepare_dtensors: Callable[[type, _Function, CodeType, CodeType], None]
    add_power: Callable[[object, int], None]
    add_trap: Callable[[object, Reason, int], None]
    add_property_trap: Callable[[object, Reason, int], None]
    add_replacement: Callable[[object, _Function], None]
    allow_tensor_hash: Callable[[CodeType], None]
    forget_other_threads: Callable[[], None]

    # Blocks.
    prepare_eager: Callable[[object, list[Any], list[Any], list[Any], object, object, Tensor], None]
    hook_handoffs: Callable[[list[Any], _Function], None]
    hook_loader: Callable[[object], None]
    hook_instances_of: Callable[[type, object], None]
    describe_extensions: Callable[[Sequence[str], Sequence[str]], None]
    registration_changes: Callable[[bool], int]
    mark_exported: Callable[[Tensor, bool], None]
    follow_environment: Callable[[Callable[[], int | None]], bool]
    open_block: Callable[[object, bool], None]
    close_block: Callable[..., None]
    close_all_blocks: Callable[[], None]
    open_blocks: Callable[[], int]
    is_recording: Callable[[], bool]
    has_pending_work: Callable[[], bool]
    flush: Callable[[], None]
    side_by_side: Callable[[list[Any], int], list[Any]]

    # Reports.
    set_library_folders: Callable[[list[str], str], None]
    listen: Callable[[bool], None]
    drain_events: Callable[[], Iterable[Event]]

    # Compiled graphs. Each is a class whose instances are called.
    GraphCall: Callable[[object, object, Sequence[int], int, int], _Function]
    ProductCalls: Callable[[str, int], _Function]
    InputCheck: Callable[[object], _Function]

    # Kernels and devices.
    class Kernel:
        def __init__(self, number: int, name: str, device: device, /, *facts: object) -> None: ...

    load_cpu_kernel: Callable[[Kernel, str], None]
    load_cuda_kernel: Callable[[Kernel, bytes, int, bool], None]
    launch_trial: Callable[[Kernel, list[Any], bool, int], None]
    open_driver: Callable[[str], int]
    can_allocate: Callable[[int, device], bool]
    is_capturing: Callable[[device], bool]
    placeholder_tensor: Callable[[int, device], Tensor]
    try_features_on_this_thread: Callable[[], None]
    trust_random_ops: Callable[[], None]
    admits_random_op: Callable[[int, dtype, int, float, float], bool]
    reserve_random: Callable[[int, device, Generator | None], tuple[int, int]]
    draw_by_aten: Callable[[int, Tensor, float, float, int, int], Tensor]

    # For tests.
    forget_schedules: Callable[[], None]
    forget_features: Callable[[], None]
    forget_random_probes: Callable[[], None]

Rows = Runtime.Rows
