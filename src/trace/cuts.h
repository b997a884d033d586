// The places at which a callable's traces are cut, because the path keeps changing there.
#pragma once

#include <Python.h>

#include <compare>
#include <cstdint>
#include <map>
#include <utility>

#include "cpython/ref.h"

namespace slipstream::trace {

struct Cut {
  enum class Kind : std::uint8_t {
    None,
    // The function has traces of its own, which its callers call for real. They end before this
    // instruction, and others begin there. Unit 0 asks only for the first.
    Junction,
    RealCall,  // the instruction is not modelled
  };

  PyCodeObject* code = nullptr;
  int unit = 0;
  Kind kind = Kind::None;

  explicit operator bool() const { return kind != Kind::None; }
  auto operator<=>(const Cut&) const = default;
};

class Cuts {
 public:
  enum class State : std::uint8_t {
    Proposed,
    Made,
    Barred,  // a recording has shown that it cannot be made
  };

  struct Entry {
    cpython::Ref code;
    State state = State::Proposed;
    bool is_idle = false;  // a real call that has no tensor work, and so gets no traces
    // What it has cost not to make it.
    std::int64_t waste = 0;
    int recordings = 0;
  };

  Entry& operator[](const Cut& cut) {
    Entry& entry = entries_[cut];
    entry.code = cpython::Ref::borrow(cpython::as_object(cut.code));
    return entry;
  }

  [[nodiscard]] State state_of(const Cut& cut) const {
    const auto found = entries_.find(cut);
    return found != entries_.end() ? found->second.state : State::Proposed;
  }
  [[nodiscard]] bool has(const Cut& cut) const { return state_of(cut) == State::Made; }

  // Whether the function has a cut of this kind, or with None, of any.
  [[nodiscard]] bool has_any(PyCodeObject* code, Cut::Kind kind = Cut::Kind::None) const {
    for (auto each = entries_.lower_bound({code}); each != entries_.end(); ++each) {
      if (each->first.code != code) break;
      const bool is_wanted = kind == Cut::Kind::None || each->first.kind == kind;
      if (is_wanted && each->second.state == State::Made) return true;
    }
    return false;
  }

  void forget(PyCodeObject* code) {
    std::erase_if(entries_, [&](const auto& each) { return each.first.code == code; });
  }

  [[nodiscard]] const std::map<Cut, Entry>& all() const { return entries_; }

 private:
  std::map<Cut, Entry> entries_;
};

}  // namespace slipstream::trace
