// The streams that pending ops were issued on, one for each device.
#pragma once

#include "core/backend.h"

namespace fb {

class Streams {
 public:
  // Adds the device's current stream. False if another of its streams is there.
  bool add_current(c10::Device device) {
    const c10::Stream stream = current_stream(device);
    const auto known = std::ranges::find(streams_, device, &c10::Stream::device);
    if (known != streams_.end()) return *known == stream;
    streams_.push_back(stream);
    return true;
  }

  c10::ArrayRef<c10::Stream> all() const { return streams_; }
  void clear() { streams_.clear(); }

 private:
  std::vector<c10::Stream> streams_;
};

}  // namespace fb
