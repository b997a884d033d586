// What the dispatcher has registered for some operators. `torch.library` can change that at any
// time, and PyTorch tells nobody of a new kernel, so the entries of its tables are compared.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace c10 {
class OperatorHandle;
class DispatchKeySet;
}  // namespace c10

namespace slipstream::runtime {

class Registrations {
 public:
  // Call it once, before all else here.
  static void listen();

  // Notes what a call with these dispatch keys depends on. False unless the operator is one of
  // ATen's, and on the CPU runs only PyTorch's own kernels. It needs no GIL.
  bool add(const c10::OperatorHandle& op, c10::DispatchKeySet keys);

  // Whether a call with these keys runs nothing but one Python function, which stands for the
  // operators that it calls. If so, notes that it must stay so.
  bool add_python_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys);

  [[nodiscard]] bool empty() const { return words_.empty(); }
  // Whether all is as it was noted. A word may lie in an operator that an earlier one vouches for.
  [[nodiscard]] bool hold() const {
    return std::ranges::all_of(words_, [](const Word& word) { return word.difference() == 0; });
  }
  // Whether an operator may have been deregistered. Its handles must then not be used.
  [[nodiscard]] bool lost_an_operator() const;
  // Such as "the CPU kernel of aten::sin", for the first thing that has changed.
  [[nodiscard]] std::string first_change() const;

  bool operator==(const Registrations& other) const { return words_ == other.words_; }

 private:
  using Aliasing [[gnu::may_alias]] = std::uintptr_t;
  struct Word {
    const void* address;
    std::uintptr_t value;

    [[nodiscard]] std::uintptr_t difference() const {
      return __atomic_load_n(static_cast<const Aliasing*>(address), __ATOMIC_RELAXED) ^ value;
    }
    bool operator==(const Word&) const = default;
  };
  struct Subject {
    std::string op;
    const char* key;  // null for the operator's definition
  };

  void add_word(const void* address, const c10::OperatorHandle& op, const char* key);

  std::vector<Word> words_;
  std::vector<Subject> subjects_;                     // one for each word
  std::vector<std::shared_ptr<const void>> kernels_;  // so that no other takes the address of one
};

}  // namespace slipstream::runtime
