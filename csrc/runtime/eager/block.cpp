#include "eager/block.h"

#include <c10/util/ScopeExit.h>

#include "eager/guards.h"
#include "eager/planner.h"
#include "eager/schedule.h"

namespace fb {
namespace {

struct Before {
  bool recording, excluded;
};

thread_local std::vector<Before> outer;
int all_open_blocks = 0;  // guarded by the GIL

void settle_thread() {
  if (Trace::idle() || TraceLock::held()) return;
  const py::gil_scoped_release released;
  const TraceLock lock;
  Trace::get().settle_thread();
}

}  // namespace

void open_block(bool record) {
  using namespace c10::impl;
  if (!record) settle_thread();
  if (all_open_blocks++ == 0) {
    arm_guards();
    Forecast::forget();
  }
  outer.push_back({std::exchange(wants_recording, record), tls_is_dispatch_key_excluded(kRecordKey)});
  restore_record_key();
  tls_set_dispatch_key_excluded(kRecordKey, false);
  ++open_blocks;
}

void close_block() {
  using namespace c10::impl;
  TORCH_CHECK(open_blocks > 0, "a fuse() block must be closed by the thread that opened it");
  const auto restore = c10::make_scope_exit([] {
    wants_recording = outer.back().recording;
    restore_record_key();
    tls_set_dispatch_key_excluded(kRecordKey, outer.back().excluded);
    outer.pop_back();
    --open_blocks;
    if (--all_open_blocks == 0) disarm_guards();
  });
  settle_thread();
}

void settle_everything() {
  if (Trace::idle() || TraceLock::held()) return;
  const TraceLock lock;
  Trace::get().settle_all();
}

void bind_eager(py::module_& module) {
  module.def("prepare_eager", [](py::object python_planner, py::handle guarded) {
    if (planner) return;
    for (py::handle entry : guarded) {
      const auto [function, kind] = entry.cast<std::pair<py::object, int>>();
      add_guard(function.ptr(), GuardKind(kind));
    }
    if (all_open_blocks > 0) arm_guards();
    register_kernels();
    planner = python_planner.release();
  });
  module.def("open_block", &open_block);
  module.def("open_blocks", [] { return open_blocks; });
  module.def("close_block", [](const py::args&) { close_block(); });
  module.def("flush", &settle_everything, py::call_guard<py::gil_scoped_release>());
  module.def("forget_schedules", [] {
    const TraceLock lock;
    forget_schedules();
  });
}

}  // namespace fb
