// A saved program, loaded. Any number of threads may call one.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "saved/trace.h"

namespace slipstream::saved {

class Program {
 public:
  // It throws BadFile, or std::system_error.
  explicit Program(const std::string& path);

  // These throw NotCovered, or what an operator throws. `arguments` is a pair: a tuple, and a dict
  // of the keywords.
  c10::IValue call(const c10::IValue& arguments);
  // With only the tensors and numbers among the arguments, in their order.
  c10::IValue call_flat(std::span<const c10::IValue> arguments);

 private:
  using Leaves = c10::SmallVector<c10::IValue, 8>;

  template <class FindLeaves>
  c10::IValue try_traces(const FindLeaves& find_leaves);
  void read(const Json& program, const std::unordered_map<std::string, at::Tensor>& tensors);

  std::vector<at::Tensor> weights_;
  std::vector<std::string> sites_;
  std::deque<Trace> traces_;        // they point into themselves, and so must not move
  std::vector<bool> is_ambiguous_;  // for each trace, if a flat call could mean another structure
  bool has_state_ = false;
  std::mutex using_state_;
  std::atomic<std::size_t> last_used_ = 0;
};

}  // namespace slipstream::saved
