// From a formula to code for the accumulator machine.
#include <algorithm>
#include <bit>
#include <bitset>
#include <cstring>
#include <utility>

#include "kernels/code.h"

namespace slipstream::kernels {
namespace {

constexpr int kNone = -1;

class Assembler {
 public:
  using Terms = std::bitset<kMaxTerms>;

  // The `early` loads are made before anything else.
  Assembler(std::span<const Term> terms, int streams, Format domain, Terms early)
      : terms_(terms), early_(early), next_slot_(streams) {
    code_.domain = domain;
    code_.streams = streams;
    code_.instructions.reserve(2 * terms.size());
    for (int id = 0; id < count(); ++id) facts_[id] = {kNone, 0, false, false};
    for (const Term& term : terms) {
      if (term.op == Op::Store) facts_[term.arguments[0]].stored = true;
    }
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
    if (std::exchange(facts_[id].scheduled, true)) return;
    const Term& term = terms_[id];
    if (term.op == Op::Constant) {
      facts_[id].slot = constant_slot(term.constant);
      return;
    }
    code_.cost += info(term.op).cost;
    if (term.op == Op::Load) {
      code_.loaded |= 1U << term.stream;
      code_.in_place |= term.overwritten_by != kNone;
    }
    if (term.op == Op::Load && !early_[id]) {
      facts_[id].slot = term.stream;
      return;
    }
    for (const int argument : arguments(id)) {
      schedule(argument);
      ++facts_[argument].uses;
    }
    order_.push_back(id);
    // Store a result while it is at hand, unless the loads have yet to be made.
    if (term.op == Op::Load || !facts_[id].stored) return;
    for (int user = id + 1; user < count(); ++user) {
      if (terms_[user].op == Op::Store && terms_[user].arguments[0] == id) schedule(user);
    }
  }

  int constant_slot(double value) {
    Code::Constant constant;
    with_lane(code_.domain, [&]<class T> {
      std::array<T, kMaxVectorBytes / sizeof(T)> numbers;
      numbers.fill(static_cast<T>(value));
      constant = std::bit_cast<Code::Constant>(numbers);
    });
    const auto known = std::ranges::find_if(code_.constants, [&](const Code::Constant& other) {
      return std::memcmp(other.data(), constant.data(), sizeof(double)) == 0;
    });
    if (known != code_.constants.end())
      return next_slot_ - static_cast<int>(code_.constants.end() - known);
    code_.constants.push_back(constant);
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
      add(Op::Load, 0, facts_[accumulator_].slot);
    }
    if (term.op == Op::Store) {
      add(Op::Store, 0, term.stream);
      code_.stored |= 1U << term.stream;
    } else {
      keep_accumulator(1);
      std::array<int, 2> others = {};
      int* other = others.data();
      for (auto input = inputs.begin(); input != inputs.end(); ++input) {
        if (input != held) *other++ = facts_[*input].slot;
      }
      add(term.op, static_cast<int>(held - inputs.begin()), others[0], others[1]);
      accumulator_ = id;
    }
    for (const int input : inputs) {
      if (--facts_[input].uses == 0 && facts_[input].slot >= next_slot_)
        free_slots_.push_back(facts_[input].slot);
    }
  }

  // Copies the accumulator to a temporary, if it has more uses than the `spared` that come next.
  void keep_accumulator(int spared) {
    if (accumulator_ == kNone || facts_[accumulator_].slot != kNone) return;
    if (facts_[accumulator_].uses <= spared) return;
    if (free_slots_.empty()) free_slots_.push_back(next_slot_ + code_.temporaries++);
    facts_[accumulator_].slot = free_slots_.back();
    free_slots_.pop_back();
    add(Op::Store, 0, facts_[accumulator_].slot);
  }

  void add(Op op, int position, int first, int second = 0) {
    code_.instructions.push_back({opcode(op, position), static_cast<std::uint8_t>(first),
                                  static_cast<std::uint8_t>(second)});
  }

  std::span<const Term> terms_;
  Terms early_;
  int next_slot_;  // once all is scheduled, the first temporary
  struct Facts {
    int slot;
    int uses;
    bool scheduled;
    bool stored;
  };
  std::array<Facts, kMaxTerms> facts_;  // for each term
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
      is_real(domain) ? with_products_merged(terms) : std::vector<Term>();
  if (!merged.empty()) terms = merged;
  Assembler plain(terms, streams, domain, {});
  const Assembler::Terms stale = plain.stale_loads();
  return stale.any() ? Assembler(terms, streams, domain, stale).run() : std::move(plain).run();
}

}  // namespace slipstream::kernels
