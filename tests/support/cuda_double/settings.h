// What tests set and read. The class of the same name in __init__.py mirrors it.
#pragma once

#include <cstdint>

struct Settings {
  int version = 13000, multiprocessors = 2, fail_next_launch = 0;
  // Of the launches so far.
  int launches = 0, last_grid = 0, last_parameter_bytes = 0, widest_access = 0;
  int wide_bytes = 0, narrow_bytes = 0;  // moved by 16-byte accesses, and by others
  int last_context = 0, capturing = 0;
  int last_stream = 0;
  int dry = 0;  // nothing is computed, and memory is only reserved
  // Of the typed device: how often the host has waited for it, and how often cuDNN would seed its dropout again.
  int waits = 0, reseeds = 0;
  int64_t placeholder_bytes = 0;  // of real memory
  // Of the allocator. It refuses to hold more than `most_bytes`, unless that is 0.
  int64_t held_bytes = 0, peak_bytes = 0, most_bytes = 0;
  int64_t* spoil_before_launch = nullptr;  // an index, which a CPU tensor would have had checked by then
};
