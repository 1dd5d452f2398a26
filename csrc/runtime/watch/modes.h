// Saves torch's modes on this thread, such as grad mode and autocast. Code that is stopped midway may not get to leave
// the modes that it has entered, so they must be compared and put back.
#pragma once

#include "core/autocast.h"
#include "core/backend.h"

namespace fb {

class Modes {
 public:
  bool have_changed() const { return summary() != summary_; }

  void restore() const {
    at::ThreadLocalState::setThreadLocalState(state_);
    at::autocast::set_autocast_cache_enabled(caches_casts_);
    while (autocast_depth() > autocast_depth_) at::autocast::decrement_nesting();
    while (autocast_depth() < autocast_depth_) at::autocast::increment_nesting();
  }

 private:
  using Summary = std::array<uint64_t, 12>;

  // `at::ThreadLocalState` cannot be compared, so this reads the parts of it that Python code can change.
  static Summary summary() {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    uint64_t autocast_dtypes = 0;
    for (const DeviceType& known : kDeviceTypes)
      autocast_dtypes = autocast_dtypes << 8 | uint8_t(at::autocast::get_autocast_dtype(known.type));
    return {keys.included_.raw_repr(),
            keys.excluded_.raw_repr(),
            autograd.get_grad_mode(),
            autograd.get_inference_mode(),
            autograd.get_fw_grad_mode(),
            autograd.get_multithreading_enabled(),
            uint64_t(at::impl::PythonTorchFunctionTLS::get_disabled_state()),
            uint64_t(at::impl::PythonTorchFunctionTLS::stack_len()),
            at::SavedTensorDefaultHooks::get_tls_state().stack.size(),
            autocast_dtypes,
            at::autocast::is_autocast_cache_enabled(),
            uint64_t(autocast_depth())};
  }

  // Torch tells the depth only to a caller that changes it.
  static int autocast_depth() {
    at::autocast::increment_nesting();
    return at::autocast::decrement_nesting();
  }

  const at::ThreadLocalState state_;
  const Summary summary_ = summary();
  const bool caches_casts_ = at::autocast::is_autocast_cache_enabled();
  const int autocast_depth_ = autocast_depth();
};

}  // namespace fb
