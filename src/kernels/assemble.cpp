// From a formula to code for the accumulator machine.
#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/loop.h"

namespace slipstream::kernels {
namespace {

constexpr int kNone = -1;

class Assembler {
 public:
  Assembler(std::span<const Term> terms, int streams) : terms_(terms), next_slot_(streams) {
    slots_.fill(kNone);
  }

  Code run() && {
    // What a store will overwrite is read before anything else.
    for (int id = 0; id < count(); ++id) {
      if (terms_[id].overwritten) schedule(id);
    }
    for (int id = 0; id < count(); ++id) {
      if (terms_[id].op == Op::Store) schedule(id);
    }
    for (const int id : order_) emit(id);
    code_.instructions.emplace_back();
    return std::move(code_);
  }

 private:
  [[nodiscard]] int count() const { return static_cast<int>(terms_.size()); }

  [[nodiscard]] std::span<const int> arguments(int id) const {
    return std::span(terms_[id].arguments).first(info(terms_[id].op).arity);
  }

  // Depth first, so that most results are used by the next instruction and never leave registers.
  void schedule(int id) {
    if (std::exchange(scheduled_[id], true)) return;
    const Term& term = terms_[id];
    if (term.op == Op::Constant) {
      slots_[id] = constant_slot(term.constant);
      return;
    }
    code_.cost += info(term.op).cost;
    if (term.op == Op::Load && !term.overwritten) {
      slots_[id] = term.stream;
      return;
    }
    for (const int argument : arguments(id)) {
      schedule(argument);
      ++uses_[argument];
    }
    order_.push_back(id);
    // Store a result while it is at hand, unless the loads have yet to be made.
    if (term.op == Op::Load) return;
    for (int user = id + 1; user < count(); ++user) {
      if (terms_[user].op == Op::Store && terms_[user].arguments[0] == id) schedule(user);
    }
  }

  int constant_slot(double value) {
    const int known = static_cast<int>(code_.numbers.size());
    for (int i = 0; i < known; ++i) {
      if (std::bit_cast<std::int64_t>(code_.numbers[i]) == std::bit_cast<std::int64_t>(value)) {
        return next_slot_ - known + i;
      }
    }
    code_.numbers.push_back(value);
    code_.constants.insert(code_.constants.end(), kMaxLanes, static_cast<float>(value));
    return next_slot_++;
  }

  void emit(int id) {
    const Term& term = terms_[id];
    if (term.op == Op::Load) {
      keep_accumulator(0);
      add(Op::Load, 0, term.stream);
      accumulator_ = id;
      return;
    }
    const std::span<const int> inputs = arguments(id);
    auto held = std::ranges::find(inputs, accumulator_);
    if (held == inputs.end()) {
      keep_accumulator(0);
      held = inputs.begin();
      accumulator_ = *held;
      add(Op::Load, 0, slots_[accumulator_]);
    }
    if (term.op == Op::Store) {
      add(Op::Store, 0, term.stream);
      code_.stored |= 1U << term.stream;
    } else {
      keep_accumulator(1);
      std::array<int, 2> others = {};
      int* other = others.data();
      for (auto input = inputs.begin(); input != inputs.end(); ++input) {
        if (input != held) *other++ = slots_[*input];
      }
      add(term.op, static_cast<int>(held - inputs.begin()), others[0], others[1]);
      accumulator_ = id;
    }
    for (const int input : inputs) {
      if (--uses_[input] == 0 && slots_[input] >= next_slot_) free_slots_.push_back(slots_[input]);
    }
  }

  // Copies the accumulator to a temporary, if it has more uses than the `spared` that come next.
  void keep_accumulator(int spared) {
    if (accumulator_ == kNone || slots_[accumulator_] != kNone) return;
    if (uses_[accumulator_] <= spared) return;
    if (free_slots_.empty()) free_slots_.push_back(next_slot_ + code_.temporaries++);
    slots_[accumulator_] = free_slots_.back();
    free_slots_.pop_back();
    add(Op::Store, 0, slots_[accumulator_]);
  }

  void add(Op op, int position, int first, int second = 0) {
    code_.instructions.push_back({opcode(op, position), static_cast<std::uint8_t>(first),
                                  static_cast<std::uint8_t>(second)});
  }

  std::span<const Term> terms_;
  int next_slot_;  // once all is scheduled, the first temporary
  std::array<bool, kMaxTerms> scheduled_ = {};
  std::array<int, kMaxTerms> uses_ = {};
  std::array<int, kMaxTerms> slots_ = {};
  std::vector<int> order_;
  std::vector<int> free_slots_;
  int accumulator_ = kNone;
  Code code_;
};

}  // namespace

Code assemble(std::span<const Term> terms, int streams, Format domain) {
  Code code = Assembler(terms, streams).run();
  code.domain = domain;
  return code;
}

}  // namespace slipstream::kernels
