// The few x86-64 instructions that generated loops are made of, as bytes.
#pragma once

#include <bit>
#include <cstdint>
#include <utility>
#include <variant>
#include <vector>

namespace slipstream::kernels::x86 {

enum class Register : std::uint8_t {
  Rax,
  Rcx,
  Rdx,
  Rbx,
  Rsp,
  Rbp,
  Rsi,
  Rdi,
  R8,
  R9,
  R10,
  R11,
  R12,
  R13,
  R14,
  R15
};

struct Ymm {
  int number = 0;
};

struct Memory {
  Register base = Register::Rax;
  std::int32_t offset = 0;
  Register index = Register::Rsp;  // which stands for none; it must be one of the first eight
};

using Source = std::variant<Ymm, Memory>;

// An AVX instruction, in the fields by which the processor's manual describes it.
struct Opcode {
  enum Prefix : std::uint8_t { NoPrefix, P66, PF3, PF2 };
  enum Map : std::uint8_t { Absent, M0F, M0F38, M0F3A };

  Prefix prefix = NoPrefix;
  Map map = Absent;
  std::uint8_t byte = 0;
  bool w = false;
  int immediate = -1;
  int extension = -1;  // of the byte, in the place of a register
};

enum class Condition : std::uint8_t {
  NotZero = 0x5,
  Less = 0xC,
  GreaterOrEqual = 0xD,
  LessOrEqual = 0xE
};

class Encoder {
 public:
  using Position = std::size_t;

  [[nodiscard]] const std::vector<std::uint8_t>& bytes() const { return bytes_; }
  [[nodiscard]] Position here() const { return bytes_.size(); }

  // `to = left (op) right`. An instruction with one source takes the default for `left`, and a
  // store has what it stores in `to`. It takes whole registers, unless its prefix is that of a
  // scalar.
  void vector(Opcode op, Ymm to, Ymm left, Source right) {
    if (op.extension >= 0) left = std::exchange(to, {op.extension});
    const int other = std::visit([](auto source) { return number_of(source); }, right);
    emit(0xC4, (to.number >= 8 ? 0 : 0x80) | 0x40 | (other >= 8 ? 0 : 0x20) | op.map,
         (op.w ? 0x80 : 0) | (15 - left.number) << 3 | (op.prefix >= Opcode::PF3 ? 0 : 4) |
             op.prefix,
         op.byte);
    std::visit([&](auto source) { operands(to.number, source); }, right);
    if (op.immediate >= 0) emit(op.immediate);
  }

  void load(Register to, Memory from) { wide(0x8B, to, from); }
  void load_address(Register to, Memory of) { wide(0x8D, to, of); }
  void store(Memory to, Register from) { wide(0x89, from, to); }
  void add(Register to, Memory other) { wide(0x03, to, other); }
  void negate(Register target) { wide(0xF7, Register{3}, target); }
  void zero(Register target) { wide(0x33, target, target); }
  void compare(Register left, auto right) { wide(0x3B, left, right); }
  void push(Register from) { with_register(0x50, from); }
  void pop(Register to) { with_register(0x58, to); }

  void multiply(Register to, Memory other) { wide(0x0FAF, to, other); }

  void compare(Register left, std::int32_t number) { with_number(7, left, number); }
  void mask(Register target, std::int32_t bits) { with_number(4, target, bits); }

  void point(Register to, const void* address) {
    with_register(0xB8, to);
    word(std::bit_cast<std::uint64_t>(address), 8);
  }

  void prefetch(Memory line) {
    emit(0x40 | number_of(line) >> 3, 0x0F, 0x18);
    operands(1, line);
  }

  // Returns the jump, for `aim`.
  Position jump_if(Condition condition) {
    emit(0x0F, 0x80 + static_cast<int>(condition), 0, 0, 0, 0);
    return here();
  }

  void aim(Position jump, Position target) {
    for (int i = 0; i < 4; ++i) bytes_[jump - 4 + i] = (target - jump) >> 8 * i & 0xFF;
  }

  void enter() { emit(0xF3, 0x0F, 0x1E, 0xFA); }  // endbr64
  void leave() { emit(0xC5, 0xF8, 0x77, 0xC3); }  // vzeroupper, ret

 private:
  static int number_of(Register which) { return static_cast<int>(which); }
  static int number_of(Ymm which) { return which.number; }
  static int number_of(Memory place) { return number_of(place.base); }

  void emit(auto... bytes) { (bytes_.push_back(static_cast<std::uint8_t>(bytes)), ...); }

  void word(std::uint64_t value, int size) {
    for (int i = 0; i < size; ++i) emit(value >> 8 * i);
  }

  void operands(int first, auto second) { emit(0xC0 | (first & 7) << 3 | (number_of(second) & 7)); }

  void operands(int first, Memory second) {
    const bool is_near = second.offset >= -128 && second.offset < 128;
    emit((is_near ? 0x44 : 0x84) | (first & 7) << 3,
         number_of(second.index) << 3 | (number_of(second) & 7));
    word(second.offset, is_near ? 1 : 4);
  }

  void wide(int opcode, Register first, auto second) {
    emit(0x48 | number_of(first) >> 3 << 2 | number_of(second) >> 3);
    if (opcode > 0xFF) emit(opcode >> 8);
    emit(opcode);
    operands(number_of(first), second);
  }

  void with_number(std::uint8_t operation, Register target, std::int32_t number) {
    wide(0x81, Register{operation}, target);
    word(number, 4);
  }

  void with_register(int opcode, Register which) {
    emit(0x48 | number_of(which) >> 3, opcode + (number_of(which) & 7));
  }

  std::vector<std::uint8_t> bytes_;
};

}  // namespace slipstream::kernels::x86
