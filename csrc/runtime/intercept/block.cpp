#include "intercept/block.h"

#include "core/planner.h"
#include "intercept/hooked.h"
#include "intercept/libraries.h"
#include "intercept/overrides.h"
#include "record/random_ops.h"
#include "record/sharing.h"
#include "schedule/flush.h"
#include "schedule/schedule.h"
#include "trace/speculation.h"

namespace fb {
namespace {

// Guarded by the GIL.
std::list<Blocks>& all_blocks = *new std::list<Blocks>;
int open_count = 0;

// No line of the user's is to blame for this one.
void flush_at_the_end() {
  const ScopedCause cause(kEndOfBlock);
  flush_this_thread();
}

void remove_entry(Blocks& blocks, size_t at) {
  const bool was_excluded = blocks.entries[at].was_excluded;
  blocks.entries.erase(blocks.entries.begin() + at);
  blocks.records = !blocks.entries.empty() && blocks.entries.back().records;
  if (at < blocks.entries.size()) {
    blocks.entries[at].was_excluded = was_excluded;
  } else if (&blocks == own_blocks) {
    c10::impl::tls_set_dispatch_key_excluded(kRecordKey, was_excluded);
  }
  restore_record_key();
  if (--open_count == 0) disarm_escapes();
}

bool remove_newest(Blocks& blocks, const void* owner) {
  for (size_t at = blocks.entries.size(); at-- > 0;) {
    if (blocks.entries[at].owner == owner) return remove_entry(blocks, at), true;
  }
  return false;
}

// A suspended generator may have left some open.
void close_all(Blocks& blocks) {
  const auto remove = c10::make_scope_exit([&] {
    while (!blocks.entries.empty()) remove_entry(blocks, blocks.entries.size() - 1);
  });
  if (&blocks == own_blocks && !blocks.entries.empty()) flush_at_the_end();
}

// Python drops a thread's dictionary before `join` returns, which is not so for C++'s thread-locals.
void on_thread_end(PyObject* capsule) {
  Blocks* const blocks = static_cast<Blocks*>(PyCapsule_GetPointer(capsule, nullptr));
  try {
    close_all(*blocks);
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    PyErr_WriteUnraisable(nullptr);
  }
  if (blocks == own_blocks) own_blocks = nullptr;
  all_blocks.remove_if([&](const Blocks& other) { return &other == blocks; });
}

Blocks& blocks_of_this_thread() {
  if (own_blocks) return *own_blocks;
  own_blocks = &all_blocks.emplace_back();
  const py::handle dictionary = PyThreadState_GetDict();
  dictionary["foreach_backend"] = py::capsule(own_blocks, nullptr, on_thread_end);
  return *own_blocks;
}

}  // namespace

bool any_block_is_open() { return open_count > 0; }

void flush_this_thread() {
  forget_fresh_storages();
  if (speculation || Trace::idle() || TraceLock::held()) return;
  const py::gil_scoped_release released;
  const TraceLock lock;
  Trace::get().flush_thread();
}

void open_block(const void* owner, bool record) {
  using namespace c10::impl;
  if (speculation && !record) speculation->fail(reasons::kCallsUnrecorded);
  record ? hook_new_extensions() : flush_at_the_end();
  Blocks& blocks = blocks_of_this_thread();
  if (open_count++ == 0) arm_escapes();
  blocks.predictor.forget();
  blocks.fresh.clear();
  blocks.entries.push_back({owner, record, tls_is_dispatch_key_excluded(kRecordKey)});
  blocks.records = record;
  restore_record_key();
  tls_set_dispatch_key_excluded(kRecordKey, false);
}

void close_block(const void* owner) {
  const auto is_its = [&](const Blocks::Entry& entry) { return entry.owner == owner; };
  const auto holds_it = [&](const Blocks& blocks) { return std::ranges::any_of(blocks.entries, is_its); };
  const bool own = own_blocks && holds_it(*own_blocks);
  if (!own && std::ranges::none_of(all_blocks, holds_it)) return;
  // Flushing lets other threads run, so the entry is looked up again.
  const auto remove = c10::make_scope_exit([&] {
    if (own && remove_newest(*own_blocks, owner)) return;
    for (Blocks& blocks : all_blocks) {
      if (remove_newest(blocks, owner)) return;
    }
  });
  own ? flush_at_the_end() : lock_and_flush_all();
}

void lock_and_flush_all() {
  forget_fresh_storages();
  if (Trace::idle() || TraceLock::held()) return;
  const TraceLock lock;
  Trace::get().flush_all();
}

void bind_eager(py::module_& module) {
  Trace::runner = run_ops;
  module.def("prepare_eager", [](py::object python_planner, py::handle hooked, py::handle dlpack_tables,
                                 py::handle fast_paths, py::handle grad, py::handle to_numpy, py::handle slice) {
    if (planner) return;
    watch_numpy(to_numpy, slice);  // before a hook is put on the same function
    for (py::handle entry : hooked) {
      const auto [function, kind] = entry.cast<std::pair<py::object, int>>();
      add_escape(function.ptr(), Escape(kind));
    }
    for (py::handle table : dlpack_tables) add_dlpack_escapes(table.cast<py::capsule>().get_pointer());
    for (py::handle entry : fast_paths) add_fast_path(entry);
    add_grad_fast_path(grad);
    if (open_count > 0) arm_escapes();
    register_kernels();
    planner = python_planner.release();
  });
  module.def("hook_handoffs", &hook_handoffs);
  module.def("hook_loader", &hook_loader);
  module.def("hook_instances_of", &hook_instances_of);
  module.def("describe_extensions", &extensions::describe);
  module.def("registration_changes", [](bool are_expected) {
    extensions::count();
    if (are_expected) expect_registrations();
    return registration_changes();
  });
  module.def("mark_exported", [](py::handle tensor, bool ends_with_it) {
    mark_exported(THPVariable_Unpack(tensor.ptr()), ends_with_it);
  });
  module.def("open_block", [](py::handle owner, bool record) { open_block(owner.ptr(), record); });
  module.def("close_block", [](py::handle owner, const py::args&) { close_block(owner.ptr()); });
  module.def("close_all_blocks", [] { close_all(blocks_of_this_thread()); });
  module.def("open_blocks", [] { return own_blocks ? own_blocks->entries.size() : 0; });
  module.def("is_recording", &wants_recording);
  module.def("has_pending_work", [] { return wants_recording() && !Trace::idle(); });
  module.def("flush", &lock_and_flush_all, py::call_guard<py::gil_scoped_release>());
  module.def("side_by_side", &side_by_side);
  bind_random_ops(module);
  module.def("forget_schedules", [] {
    const TraceLock lock;
    forget_schedules();
  });
}

}  // namespace fb
