"""Every threshold that decides what fuses, with its reason. The runtime has them too, as `policy::kMaxChain` and so on.

How one launch is tuned belongs to its back end, and the size of a cache to that cache.
"""

from enum import IntEnum

# What makes a loop

# A value with more readers belongs to the whole loop, not to one of its iterations.
MAX_FAN_OUT = 8
# An array has many readers within one iteration too.
MAX_ARRAY_FAN_OUT = 3 * MAX_FAN_OUT
# A running total of fewer items is more likely one iteration's own arithmetic.
MIN_ACCUMULATION = 4
# A running total of this many arrays is cut into pieces, so that its kernels do not depend on their number.
MIN_ARRAY_ACCUMULATION = 8
ARRAYS_PER_PIECE = 4
# Planning a longer `stack` as one op for each item would take more time than it saves.
MAX_EXPANDED_STACK = 1024

# What one kernel does

# This many ops bound the build time and the number of operands.
MAX_CHAIN = 96
# A longer slice would fall out of the cache between two passes, and is too much work for one block of a GPU.
MAX_SHORT_SLICE = 1 << 15
# Past these, storing a temporary is cheaper than computing it again.
MAX_RECOMPUTED_OPS = 32
MAX_RECOMPUTED_ARRAYS = 4
# A product of more multiplications keeps the device busy by itself.
MAX_CPU_PRODUCT_WORK = 1 << 18
MAX_CUDA_PRODUCT_WORK = 1 << 35
# The CPU cuts a batch into parts of about this many multiplications, whatever the number of threads that share them.
CPU_BATCH_PART_WORK = 1 << 20
# A factorisation of a small matrix takes about this many times as long as a product of its size.
SOLVER_COST = 8
# CUDA sorts longer slices in a way that depends on how many there are, which could order ties otherwise.
MAX_BATCHED_SORT = 4096

# When a block's work runs early

# This bounds the trace's own memory.
MAX_PENDING_OPS = 1 << 17
# A tensor that is written this often, over more than this many ops, is in a later step of a training loop.
MAX_PENDING_WRITES = 24
MAX_WRITE_DISTANCE = 96
# Planning takes time that grows with the square of the views that overlap.
MAX_OVERLAPPING_VIEWS = 32

# Code beside a block

# Each guard of an extension's function is compiled into the runtime. Pybind11 and nanobind need a few for a whole
# library, Cython one for each function, and Inductor one for each CPU kernel. Past this, blocks record nothing.
MAX_NATIVE_FUNCTIONS = 4096

# A chain that no other tensor shares

# A kernel of its own saves trips through memory if this many of its ops are this large.
MIN_LONE_OPS = 2
MIN_LONE_ELEMENTS = 1 << 15
# A longer chain is a model, not one iteration of a loop.
MAX_LONE_OPS = 256
# A call that has run alone this often is expected to do so again, and is not recorded.
MIN_RUNS_ALONE = 2
# Recording a larger one costs little beside the op.
MAX_PREDICTED_ELEMENTS = 8192
# Each op that ran alone pays for this many predictions, so that a loop is tried again from time to time.
PREDICTIONS_PER_OP = 16
MAX_PREDICTIONS = 1024

# The memory allowance, in eighths

# For a wave's temporaries, or the new tensors that a commit makes before it frees the old ones.
WAVE_EIGHTHS = 4
# For tensors that the program has dropped and that pending ops still read, or the numbers that a commit draws ahead.
RETAINED_EIGHTHS = 2
# For temporaries that one phase of a flush leaves for a later one.
PHASE_EIGHTHS = 2
# For what a commit sends, receives, and keeps between its collectives. It has no phases and draws nothing.
COLLECTIVE_EIGHTHS = 4
# For the factorisations of all rows, which a dry run makes and the commit uses.
SOLVED_EIGHTHS = 3
# For the copies that gather matrices into a batch.
PRODUCT_EIGHTHS = 1
# Retained tensors are counted again once this much has come into the trace.
RECOUNT_EIGHTHS = 1
# A graph retains nothing and has no phases, so its waves get more.
GRAPH_WAVE_EIGHTHS = 6
# On a device with streams, batches take their eighths of what a step or a map writes, up to this much.
MAX_BATCH_ROOM_MB = 2048
# For each thread of the CPU. A wave that stays in the cache saves all trips through memory but the first.
CACHED_WAVE_BYTES = 4 << 20

# Running Python once per shape


class Merging(IntEnum):
    """How far rows may differ in their shapes, or in their groups, and still share a class."""

    ALIKE = 0  # in any shape, if all of a row's arrays are contiguous and have one; in any numbers but 0
    EQUAL = 1  # in sizes, if the same ones are 1 and the same ones are equal; in the group, if its settings are equal
    NONE = 2


# With fewer parameters for each proxy row, a block is quicker.
MIN_ROWS_PER_PROXY = 2
# Rows that overlap run in rounds. With fewer rows in each, the plain loop is quicker.
MIN_ROWS_PER_ROUND = 4
# An audit vouches for steps that treat up to this many times as many rows in some way.
MAX_GROWTH_AFTER_AUDIT = 2
# Reading a row takes time that grows with the square of its tensors and containers.
MAX_ROW_NODES = 512
# Containers are read by recursion.
MAX_ROW_DEPTH = 32
# An optimizer's own CPU tensor of up to this size may be a counter, which is copied so that it can be put back.
MAX_COUNTER_BYTES = 1024
# A snapshot of this size takes some milliseconds. A model of 10,000 modules has a third as many entries.
MAX_WATCHED_ENTRIES = 1 << 20
# `foreach_map` compares the snapshot after each class of rows, and no more entries than this in all.
MAX_COMPARED_ENTRIES = 1 << 25
# A watched Python call also takes room on the C stack, which no recursion limit guards.
MAX_WATCHED_CALL_DEPTH = 1000
# Even the smallest allowance has this much room for an audit, which is enough for a model of a usual size.
MIN_AUDIT_BYTES = 4 << 20
# Each wrong guess of a branch costs a speculation, and settles at least one more branch of each row.
MAX_GUESSES = 6
# A lone failure may be a periodic one. After each further one in a row, an optimizer waits this many times as many
# steps before it speculates again.
BACKOFF_FACTOR = 4
MAX_BACKOFF_STEPS = 256
