#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "shape_infer/support/error.h"

namespace preshape::ops {

/// C++ objects that Python holds by number, since the stable ABI has no custom classes.
template <typename Object>
class Handles {
 public:
  int64_t add(std::shared_ptr<Object> object) {
    const std::lock_guard lock(mutex_);
    objects_.emplace(++last_, std::move(object));
    return last_;
  }

  std::shared_ptr<Object> at(int64_t handle) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    if (found == objects_.end()) throw Error("the handle is not open");
    return found->second;
  }

  void remove(int64_t handle) {
    std::unique_lock lock(mutex_);
    // Its destructor may wait, so it runs without the lock.
    const auto removed = objects_.extract(handle);
    lock.unlock();
  }

 private:
  std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<Object>> objects_;
  int64_t last_ = 0;
};

}  // namespace preshape::ops
