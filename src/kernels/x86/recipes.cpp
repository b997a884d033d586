#include "kernels/x86/recipes.h"

#include <algorithm>

namespace slipstream::kernels::x86 {
namespace {

using enum Place;
using enum OpInfo::Takes;

constexpr Mnemonic kAnd = real(0x54);
constexpr Mnemonic kAndNot = real(0x55);  // ~left & right
constexpr Mnemonic kOr = real(0x56);
constexpr Mnemonic kXor = real(0x57);
constexpr Mnemonic kBlend{{Opcode::P66, Opcode::M0F3A, 0x4A}, {Opcode::P66, Opcode::M0F3A, 0x4B}};

constexpr Mnemonic kSqrt = real(0x51);
constexpr Mnemonic kAdd = real(0x58);
constexpr Mnemonic kMul = real(0x59);
constexpr Mnemonic kSub = real(0x5C);
constexpr Mnemonic kMin = real(0x5D);  // `right` if either is NaN
constexpr Mnemonic kDiv = real(0x5E);
constexpr Mnemonic kMax = real(0x5F);
constexpr Mnemonic kAccumulate{in_38(0xB8), in_38(0xB8, true)};  // to += left * right
constexpr Mnemonic kEqual = real(0xC2, 0);
constexpr Mnemonic kLess = real(0xC2, 1);
constexpr Mnemonic kLessEqual = real(0xC2, 2);
constexpr Mnemonic kUnordered = real(0xC2, 3);
constexpr Mnemonic kNotEqual = real(0xC2, 4);

constexpr Mnemonic kIntAdd{in_0f(0xFE), in_0f(0xD4)};
constexpr Mnemonic kIntSub{in_0f(0xFA), in_0f(0xFB)};
constexpr Mnemonic kIntMul{in_38(0x40), {}};
constexpr Mnemonic kIntEqual{in_0f(0x76), in_38(0x29)};
constexpr Mnemonic kIntGreater{in_0f(0x66), in_38(0x37)};
constexpr Mnemonic kShiftLeft{in_38(0x47), in_38(0x47, true)};
constexpr Mnemonic kShiftRight{in_38(0x46), {}};

constexpr Mnemonic shifted_left(int bits) {
  return {{Opcode::P66, Opcode::M0F, 0x72, false, bits, 6}, {}};
}
constexpr Mnemonic shifted_right(int bits) {
  return {{Opcode::P66, Opcode::M0F, 0x72, false, bits, 2}, {}};
}
constexpr Mnemonic kStoreHalves{{Opcode::P66, Opcode::M0F3A, 0x1D, false, 0}, {}};  // to `right`
constexpr Mnemonic kWidenHalves{in_38(0x13), {}};

// clang-format off
constexpr Recipe kRecipes[] = {
    {Op::Neg, Reals, {{kXor, Result, Sign, A}}},
    {Op::Abs, Reals, {{kAndNot, Result, Sign, A}}},
    {Op::Square, Reals, {{kMul, Result, A, A}}},
    {Op::Sqrt, Reals, {{kSqrt, Result, None, A}}},
    {Op::Add, Reals, {{kAdd, Result, A, B}}},
    {Op::Sub, Reals, {{kSub, Result, A, B}}},
    {Op::Mul, Reals, {{kMul, Result, A, B}}},
    {Op::Div, Reals, {{kDiv, Result, A, B}}},
    {Op::Max, Reals, {{kUnordered, Spare, A, A}, {kMax, Result, A, B}, {kOr, Result, Result, Spare}}},
    {Op::Min, Reals, {{kUnordered, Spare, A, A}, {kMin, Result, A, B}, {kOr, Result, Result, Spare}}},
    {Op::AtLeast, Reals, {{kMax, Result, B, A}}},
    {Op::AtMost, Reals, {{kMin, Result, B, A}}},
    {Op::CopySign, Reals, {{kAnd, Spare, Sign, B}, {kAndNot, Result, Sign, A}, {kOr, Result, Result, Spare}}},
    {Op::RoundToBrain, Reals, {{shifted_left(15), Spare, None, A}, {shifted_right(31), Spare, None, Spare},
                               {kIntAdd, Spare, Spare, A}, {kIntAdd, Spare, Spare, UnderHalf},
                               {shifted_right(16), Spare, None, Spare}, {shifted_left(16), Spare, None, Spare},
                               {kUnordered, Result, A, A}, {kOr, Result, Result, Spare}}},
    {Op::RoundToHalf, Reals, {{kStoreHalves, A, None, Spare}, {kWidenHalves, Result, None, Spare}}},
    {Op::Less, Reals, {{kLess, Spare, A, B}, {kAnd, Result, Spare, One}}},
    {Op::LessEqual, Reals, {{kLessEqual, Spare, A, B}, {kAnd, Result, Spare, One}}},
    {Op::Equal, Reals, {{kEqual, Spare, A, B}, {kAnd, Result, Spare, One}}},
    {Op::NotEqual, Reals, {{kNotEqual, Spare, A, B}, {kAnd, Result, Spare, One}}},
    {Op::Where, Reals, {{kEqual, Spare, Zero, A}, {kBlend, Result, B, C, Spare}}},
    {Op::MulAdd, Reals, {{kMove, Spare, None, C}, {kAccumulate, Spare, A, B}, {kMove, Result, None, Spare}}},
    {Op::AddProduct, Reals, {{kMul, Spare, A, B}, {kAdd, Result, C, Spare}}},
    {Op::SubProduct, Reals, {{kMul, Spare, A, B}, {kSub, Result, C, Spare}}},

    {Op::Neg, Integers, {{kIntSub, Result, Zero, A}}},
    {Op::Abs, Integers, {{kIntSub, Spare, Zero, A}, {kBlend, Result, A, Spare, A}}},
    {Op::Square, Integers, {{kIntMul, Result, A, A}}},
    {Op::Add, Integers, {{kIntAdd, Result, A, B}}},
    {Op::Sub, Integers, {{kIntSub, Result, A, B}}},
    {Op::Mul, Integers, {{kIntMul, Result, A, B}}},
    {Op::Max, Integers, {{kIntGreater, Spare, B, A}, {kBlend, Result, A, B, Spare}}},
    {Op::Min, Integers, {{kIntGreater, Spare, A, B}, {kBlend, Result, A, B, Spare}}},
    {Op::AtLeast, Integers, {{kIntGreater, Spare, B, A}, {kBlend, Result, A, B, Spare}}},
    {Op::AtMost, Integers, {{kIntGreater, Spare, A, B}, {kBlend, Result, A, B, Spare}}},
    {Op::BitAnd, Integers, {{kAnd, Result, A, B}}},
    {Op::BitOr, Integers, {{kOr, Result, A, B}}},
    {Op::BitXor, Integers, {{kXor, Result, A, B}}},
    {Op::ShiftLeft, Integers, {{kShiftLeft, Result, A, B}}},
    {Op::ShiftRight, Integers, {{kShiftRight, Result, A, B}}},
    {Op::Less, Integers, {{kIntGreater, Spare, B, A}, {kAnd, Result, Spare, One}}},
    {Op::LessEqual, Integers, {{kIntGreater, Spare, A, B}, {kAndNot, Result, Spare, One}}},
    {Op::Equal, Integers, {{kIntEqual, Spare, A, B}, {kAnd, Result, Spare, One}}},
    {Op::NotEqual, Integers, {{kIntEqual, Spare, A, B}, {kAndNot, Result, Spare, One}}},
    {Op::Where, Integers, {{kIntEqual, Spare, Zero, A}, {kBlend, Result, B, C, Spare}}},
    {Op::MulAdd, Integers, {{kIntMul, Spare, A, B}, {kIntAdd, Result, Spare, C}}},

    {Op::And, All, {{kAnd, Result, A, B}}},
    {Op::Or, All, {{kOr, Result, A, B}}},
};
// clang-format on

}  // namespace

const Recipe* recipe_for(Op op, Format domain) {
  const auto* found = std::ranges::find_if(kRecipes, [&](const Recipe& recipe) {
    return recipe.op == op && OpInfo{.takes = recipe.takes}.works_in(domain) &&
           std::ranges::all_of(recipe.lines, [&](const Line& line) {
             return line.mnemonic.in(domain).map != Opcode::Absent;
           });
  });
  return found == std::end(kRecipes) ? nullptr : found;
}

}  // namespace slipstream::kernels::x86
