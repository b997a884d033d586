// From a formula to code for the accumulator machine.
#include <algorithm>
#include <bit>
#include <bitset>
#include <utility>

#include "kernels/loop.h"

namespace slipstream::kernels {
namespace {

constexpr int kNone = -1;

class Assembler {
 public:
  using Terms = std::bitset<kMaxTerms>;

  // The `early` loads are made before anything else.
  Assembler(std::span<const Term> terms, int streams, Terms early)
      : terms_(terms), early_(early), next_slot_(streams) {
    slots_.fill(kNone);
    for (int id = 0; id < count(); ++id) {
      if (early_[id]) schedule(id);
    }
    for (int id = 0; id < count(); ++id) {
      if (terms_[id].op == Op::Store) schedule(id);
    }
  }

  // The loads that would be used after a store has overwritten them.
  [[nodiscard]] Terms stale_loads() const {
    Terms stale;
    std::bitset<kMaxStreams> stored;
    for (const int id : order_) {
      for (const int argument : arguments(id)) {
        const int stream = terms_[argument].overwritten_by;
        if (stream != kNone && stored[stream]) stale.set(argument);
      }
      if (terms_[id].op == Op::Store) stored.set(terms_[id].stream);
    }
    return stale;
  }

  Code run() && {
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
    if (term.op == Op::Load && !early_[id]) {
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
  Terms early_;
  int next_slot_;  // once all is scheduled, the first temporary
  std::array<bool, kMaxTerms> scheduled_ = {};
  std::array<int, kMaxTerms> uses_ = {};
  std::array<int, kMaxTerms> slots_ = {};
  std::vector<int> order_;
  std::vector<int> free_slots_;
  int accumulator_ = kNone;
  Code code_;
};

// A product of two arrays that is added to a running result would need a temporary for that result.
std::vector<Term> with_products_merged(std::span<const Term> given) {
  std::vector<Term> terms(given.begin(), given.end());
  std::array<int, kMaxTerms> uses = {};
  for (const Term& term : terms) {
    for (int i = 0; i < info(term.op).arity; ++i) ++uses[term.arguments[i]];
  }
  const auto is_given = [&](int id) { return info(terms[id].op).arity == 0; };
  for (Term& term : terms) {
    const int choices = term.op == Op::Add ? 2 : term.op == Op::Sub ? 1 : 0;
    for (int choice = 0; choice < choices; ++choice) {
      const int rest = term.arguments[choice];
      const int id = term.arguments[1 - choice];
      const auto [a, b, unused] = terms[id].arguments;
      if (terms[id].op != Op::Mul || uses[id] != 1 || !is_given(a) || !is_given(b) ||
          is_given(rest))
        continue;
      term = {.op = term.op == Op::Add ? Op::AddProduct : Op::SubProduct,
              .arguments = {a, b, rest}};
      break;
    }
  }
  return terms;
}

}  // namespace

Code assemble(std::span<const Term> terms, int streams, Format domain) {
  const std::vector<Term> merged =
      domain == Format::Float ? with_products_merged(terms) : std::vector<Term>();
  if (!merged.empty()) terms = merged;
  Assembler plain(terms, streams, {});
  const Assembler::Terms stale = plain.stale_loads();
  Code code = stale.any() ? Assembler(terms, streams, stale).run() : std::move(plain).run();
  code.domain = domain;
  return code;
}

}  // namespace slipstream::kernels
