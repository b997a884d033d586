// For each row, the function has three loops: over several vectors at a time, over one, and over
// single numbers. Each has the whole formula, with the accumulator and the first temporaries in
// registers.
#include "kernels/x86/generate.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "kernels/x86/recipes.h"

namespace slipstream::kernels::x86 {
namespace {

constexpr int kVector = 32;
constexpr int kLine = 64;
// This many chains of operations, side by side, hide each other's latency.
constexpr int kMostVectors = 4;
// A row of this many bytes is worth aligning.
constexpr int kLongRow = 512;

// The registers below these hold the accumulator, and then as many temporaries as fit.
constexpr int kHeldRegisters = 12;
constexpr Ymm kArguments[] = {{12}, {13}};
constexpr Ymm kSpare{14};
constexpr Ymm kNumber{15};

constexpr Register kRows = Register::Rdi;  // the function's argument
constexpr Register kLength = Register::Rsi;
constexpr Register kPosition = Register::Rdx;
constexpr Register kAddresses[] = {Register::Rax, Register::Rcx};
// All but the first four belong to the caller, and are saved.
constexpr Register kPointers[] = {Register::R8,  Register::R9,  Register::R10, Register::R11,
                                  Register::Rbx, Register::Rbp, Register::R12, Register::R13,
                                  Register::R14, Register::R15};
constexpr std::size_t kFreePointers = 4;

template <class T>
constexpr T kNumbers[] = {0, 1, static_cast<T>(-0.0),
                          static_cast<T>(std::bit_cast<float>(0x7FFF))};  // in the order of Place

Memory field(std::size_t offset) { return {kRows, static_cast<std::int32_t>(offset)}; }

// Where a stream's row starts, or the first constant or the first temporary lies.
Memory pointer_in(const Code& code, int slot) {
  if (slot < code.streams) return field(offsetof(Rows, starts) + slot * sizeof(std::byte*));
  return field(slot < code.first_temporary() ? offsetof(Rows, constants)
                                             : offsetof(Rows, temporaries));
}

// The slots whose pointers stay in kPointers. The first constant and the first temporary stand for
// the rest. What is written comes first: where the system forbids a load to pass a store whose
// address is not yet known, fetching that address in each step would make the loop three times as
// slow.
class Pointers {
 public:
  explicit Pointers(const Code& code) {
    const auto add_streams = [&](std::uint32_t set) {
      for (; set != 0; set &= set - 1) slots_.push_back(std::countr_zero(set));
    };
    if (code.temporaries != 0) slots_.push_back(code.first_temporary());
    add_streams(code.stored);
    if (!code.constants.empty()) slots_.push_back(code.streams);
    add_streams(code.loaded);
    slots_.resize(std::min(slots_.size(), std::size(kPointers)));
  }

  [[nodiscard]] const std::vector<int>& slots() const { return slots_; }

  [[nodiscard]] std::optional<Register> of(int slot) const {
    const auto held = std::ranges::find(slots_, slot);
    return held == slots_.end() ? std::nullopt : std::optional(kPointers[held - slots_.begin()]);
  }

 private:
  std::vector<int> slots_;
};

// Writes the formula once.
class Body {
 public:
  // With `is_single`, each vector is one number repeated, and only that is stored.
  Body(Encoder& out, const Code& code, std::uint32_t repeated, int vectors, bool is_single)
      : out_(out),
        code_(code),
        held_(code),
        repeated_(repeated),
        vectors_(vectors),
        is_single_(is_single) {}

  void write() {
    for (const Instruction& instruction : code_.instructions) {
      const Op op = op_of(instruction.opcode);
      if (op == Op::Load) {
        fetch(instruction.first);
      } else if (op == Op::Store) {
        put(instruction.first);
      } else if (op != Op::Constant) {
        compute(op, instruction);
      } else if (instruction.opcode == kPrefetch && vectors_ > 1) {
        const Memory at = std::get<Memory>(locate(instruction.first, 0).first);
        for (int line = 0; line < vectors_ * kVector; line += kLine)
          out_.prefetch({at.base, kPrefetchBytes + line, at.index});
      }
    }
  }

 private:
  // Where the vectors of a slot are.
  struct Operand {
    Source first;
    int step = 1;            // from each to the next, in vectors
    bool is_single = false;  // only the number at its address counts

    [[nodiscard]] Source at(int vector) const {
      if (const auto* memory = std::get_if<Memory>(&first))
        return Memory{memory->base, memory->offset + vector * step * kVector, memory->index};
      return Ymm{std::get<Ymm>(first).number + vector * step};
    }
  };

  void apply(const Mnemonic& mnemonic, Ymm to, Source from) {
    out_.vector(mnemonic.in(code_.domain), to, {}, from);
  }

  Register pointer_to(int slot, int which) {
    if (const std::optional<Register> held = held_.of(slot)) return *held;
    out_.load(kAddresses[which], pointer_in(code_, slot));
    return kAddresses[which];
  }

  // An instruction has up to two slots, and `which` keeps their registers apart.
  Operand locate(int slot, int which) {
    if (const int temporary = slot - code_.first_temporary(); temporary >= 0) {
      if ((temporary + 2) * vectors_ <= kHeldRegisters) return {Ymm{(temporary + 1) * vectors_}};
      return {Memory{pointer_to(code_.first_temporary(), which), temporary * vectors_ * kVector}};
    }
    if (const int constant = slot - code_.streams; constant >= 0)
      return {Memory{pointer_to(code_.streams, which), constant * kMaxVectorBytes}, 0};
    if ((repeated_ >> slot & 1) != 0) return {Memory{pointer_to(slot, which)}, 0, true};
    return {Memory{pointer_to(slot, which), 0, kPosition}, 1, is_single_};
  }

  // A repeated number is loaded once for all vectors.
  Operand open(int slot, int which) {
    const Operand operand = locate(slot, which);
    if (operand.step != 0 && !operand.is_single) return operand;
    apply(kBroadcast, kArguments[which], operand.first);
    return {kArguments[which], 0};
  }

  void fetch(int slot) {
    const Operand from = open(slot, 0);
    for (int v = 0; v < vectors_; ++v) apply(kMove, {v}, from.at(v));
  }

  void put(int slot) {
    const Operand to = locate(slot, 0);
    for (int v = 0; v < vectors_; ++v) apply(to.is_single ? kStoreOne : kStore, {v}, to.at(v));
  }

  void load_number(const Recipe& recipe) {
    for (const Line& line : recipe.lines) {
      for (const Place place : {line.left, line.right}) {
        if (place < Place::Zero || place == Place::None) continue;
        const int index = static_cast<int>(place) - static_cast<int>(Place::Zero);
        out_.point(kAddresses[0], with_lane(code_.domain, [&]<class T>() -> const void* {
                     return &kNumbers<T>[index];
                   }));
        return apply(kBroadcast, kNumber, Memory{kAddresses[0]});
      }
    }
  }

  void compute(Op op, Instruction instruction) {
    const Recipe& recipe = *recipe_for(op, code_.domain);
    const int held = instruction.opcode - opcode(op);
    load_number(recipe);
    std::array<Operand, 2> others;
    for (int i = 0; i + 1 < info(op).arity; ++i)
      others[i] = open(i == 0 ? instruction.first : instruction.second, i);
    for (int v = 0; v < vectors_; ++v) {
      std::array<Source, 2> arguments = {others[0].at(v), others[1].at(v)};
      // Only the right operand of an instruction can be in memory.
      const auto find = [&](Place place, bool needs_register) -> Source {
        const int index = static_cast<int>(place);
        if (place == Place::None) return Ymm{};
        if (place == Place::Result || index == held) return Ymm{v};
        if (place >= Place::Spare) return place == Place::Spare ? kSpare : kNumber;
        const int which = index < held ? index : index - 1;
        if (needs_register && std::holds_alternative<Memory>(arguments[which])) {
          apply(kMove, kArguments[which], arguments[which]);
          arguments[which] = kArguments[which];
        }
        return arguments[which];
      };
      const auto in_register = [&](Place place) { return std::get<Ymm>(find(place, true)); };
      for (const Line& line : recipe.lines) {
        Opcode encoded = line.mnemonic.in(code_.domain);
        if (line.mask != Place::None) encoded.immediate = in_register(line.mask).number << 4;
        const Ymm left = in_register(line.left);
        out_.vector(encoded, in_register(line.to), left, find(line.right, false));
      }
    }
  }

  Encoder& out_;
  const Code& code_;
  Pointers held_;
  std::uint32_t repeated_;
  int vectors_;
  bool is_single_;
};

class Generator {
 public:
  Generator(const Code& code, Streams streams) : code_(code), streams_(streams), held_(code) {}

  std::vector<std::uint8_t> run() && {
    const std::vector<int>& held = held_.slots();
    out_.enter();
    for (std::size_t i = 0; i < held.size(); ++i) {
      if (i >= kFreePointers) out_.push(kPointers[i]);
      if (held[i] >= code_.streams) out_.load(kPointers[i], pointer_in(code_, held[i]));
    }
    const Memory row = field(offsetof(Rows, row));
    out_.zero(kScratch);
    const Position next_row = out_.here();
    out_.store(row, kScratch);
    find_starts(kScratch);
    write_row();
    out_.load(kScratch, row);
    out_.load_address(kScratch, {kScratch, 1});
    out_.compare(kScratch, field(offsetof(Rows, count)));
    out_.aim(out_.jump_if(Condition::Less), next_row);
    for (std::size_t i = held.size(); i-- > kFreePointers;) out_.pop(kPointers[i]);
    out_.leave();
    return out_.bytes();
  }

 private:
  using Position = Encoder::Position;
  static constexpr Register kScratch = kAddresses[0];

  [[nodiscard]] int item() const { return static_cast<int>(info(code_.domain).size); }

  // As RowStep::at.
  void find_starts(Register row) {
    for (std::uint32_t used = code_.loaded | code_.stored; used != 0; used &= used - 1) {
      const int stream = std::countr_zero(used);
      const std::size_t step = offsetof(Rows, steps) + stream * sizeof(RowStep);
      const Register start = held_.of(stream).value_or(kAddresses[1]);
      out_.load_address(start, {row});
      out_.multiply(start, field(step + offsetof(RowStep, stride)));
      if ((streams_.displaced >> stream & 1) != 0) {
        out_.add(start, field(step + offsetof(RowStep, displacements)));
        out_.load(start, {start});
      }
      out_.add(start, field(step + offsetof(RowStep, data)));
      if (start == kAddresses[1]) out_.store(pointer_in(code_, stream), start);
    }
  }

  // Takes steps of `width` bytes while they fit.
  void write_loop(int width) {
    const auto compare_end = [&] {
      out_.load_address(kScratch, {kPosition, width});
      out_.compare(kLength, kScratch);
    };
    compare_end();
    const Position skip = out_.jump_if(Condition::Less);
    const Position body = out_.here();
    Body(out_, code_, streams_.repeated, std::max(width / kVector, 1), width < kVector).write();
    out_.load_address(kPosition, {kPosition, width});
    compare_end();
    out_.aim(out_.jump_if(Condition::GreaterOrEqual), body);
    out_.aim(skip, out_.here());
  }

  // The bytes before the first whole vector of the first result, if the row is long.
  template <class Then>
  void with_head_in(Register head, Then then) {
    out_.compare(kLength, kLongRow);
    const Position is_short = out_.jump_if(Condition::Less);
    out_.load_address(head, {*held_.of(std::countr_zero(code_.stored))});
    out_.negate(head);
    out_.mask(head, kVector - item());
    then();
    out_.aim(is_short, out_.here());
  }

  // A store that crosses a line of the cache is slow. So the head of a long row is left until last,
  // and is then taken as a short row. Unless the code works in place, a part of a vector is taken
  // as a whole one that overlaps its neighbour.
  void write_row() {
    out_.load(kLength, field(offsetof(Rows, length)));
    out_.zero(kPosition);
    with_head_in(kPosition, [] {});
    write_loop(kMostVectors * kVector);
    const Position rest = out_.here();
    write_loop(kVector);
    if (!code_.in_place) {
      out_.compare(kLength, kPosition);
      const Position is_done = out_.jump_if(Condition::LessOrEqual);
      out_.load_address(kPosition, {kLength, -kVector});
      out_.compare(kPosition, 0);
      out_.aim(out_.jump_if(Condition::GreaterOrEqual), rest);
      out_.zero(kPosition);
      out_.aim(is_done, out_.here());
    }
    write_loop(item());
    out_.zero(kPosition);
    // Of these instructions, only the mask sets the flags.
    with_head_in(kLength, [&] {
      if (!code_.in_place) out_.load_address(kLength, {kPosition, kVector});
      out_.aim(out_.jump_if(Condition::NotZero), rest);
    });
  }

  Encoder out_;
  const Code& code_;
  Streams streams_;
  Pointers held_;
};

}  // namespace

bool can_generate(const Code& code) {
  return code.stored != 0 && std::ranges::all_of(code.instructions, [&](Instruction instruction) {
           const Op op = op_of(instruction.opcode);
           return op <= Op::Constant || recipe_for(op, code.domain) != nullptr;
         });
}

std::vector<std::uint8_t> generate(const Code& code, Streams streams) {
  return Generator(code, streams).run();
}

}  // namespace slipstream::kernels::x86
