// Recurrent cells and layers, with the sizes that their modules give them.
#include <utility>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

constexpr std::int64_t kLstmGates = 4;
constexpr std::int64_t kGruGates = 3;

void expect_tensor(Call& call, const Operand& x, Ints sizes) {
  if (x.dtype != call[0].dtype || !same_dims(x.sizes, sizes) || x.numel() == 0) call.unknown();
}

// The sizes of a cell's state.
Dims check_cell(Call& call, const Operand& state, std::int64_t gates) {
  const Operand& input = call[0];
  call.expect(input.dtype, kFloats);
  if (input.rank() != 2 || state.rank() != 2) {
    call.unknown();
    return {};
  }
  const std::int64_t width = state.sizes[1];
  expect_tensor(call, state, {input.sizes[0], width});
  expect_tensor(call, call[2], {gates * width, input.sizes[1]});
  expect_tensor(call, call[3], {gates * width, width});
  for (const std::size_t bias : {4, 5}) {
    if (call.has(bias)) expect_tensor(call, call[bias], {gates * width});
  }
  return dims_of(state.sizes);
}

// One of the gates, which lie side by side.
Temporary gate_of(Dtype dtype, const Dims& sizes, std::int64_t gates) {
  return {sizes, {gates * sizes[1], 1}, dtype};
}

void give_layers(Call& call, std::span<const Operand> states, std::int64_t gates) {
  const Operand& input = call[0];
  const std::int64_t layers = call.integer(4);
  const std::int64_t directions = call.flag(7) ? 2 : 1;
  const std::int64_t each = call.flag(3) ? 4 : 2;
  const bool batch_first = call.flag(8);
  const double rate = call.real(5);
  call.expect(input.dtype, kWideFloats);
  if (input.rank() != 3 || input.numel() == 0 || states[0].rank() != 3 || layers <= 0 ||
      layers > INT16_MAX || !(rate >= 0 && rate <= 1) ||
      static_cast<std::int64_t>(call.count(2)) != layers * directions * each)
    return call.unknown();
  const std::int64_t batch = input.sizes[batch_first ? 0 : 1];
  const std::int64_t width = states[0].sizes[2];
  for (const Operand& state : states)
    expect_tensor(call, state, {layers * directions, batch, width});
  for (std::int64_t cell = 0; cell < layers * directions; ++cell) {
    const auto parameter = [&](std::int64_t index) { return call.item(2, cell * each + index); };
    const std::int64_t inputs = cell < directions ? input.sizes[2] : directions * width;
    expect_tensor(call, parameter(0), {gates * width, inputs});
    expect_tensor(call, parameter(1), {gates * width, width});
    for (std::int64_t bias = 2; bias < each; ++bias)
      expect_tensor(call, parameter(bias), {gates * width});
  }
  const std::int64_t steps = input.sizes[batch_first ? 1 : 0];
  TensorType& output = call.fresh(input.dtype, {steps, batch, directions * width}).type;
  if (batch_first) {
    std::swap(output.sizes[0], output.sizes[1]);
    std::swap(output.strides[0], output.strides[1]);
  }
  for (const Operand& state : states) call.fresh(input.dtype, state.sizes);
}

}  // namespace

void lstm_cell(Call& call) {
  if (call.count(1) != 2) return call.raises();
  const Operand memory = call.item(1, 1);
  const Dims sizes = check_cell(call, call.item(1, 0), kLstmGates);
  expect_tensor(call, memory, sizes);
  if (call.failed()) return;
  const Temporary gate = gate_of(memory.dtype, sizes, kLstmGates);
  const Temporary next = iterated(memory.dtype, {gate, memory});
  call.fresh(iterated(memory.dtype, {gate, iterated(memory.dtype, {next})}));
  call.fresh(next);
}

void gru_cell(Call& call) {
  const Operand& state = call[1];
  const Dims sizes = check_cell(call, state, kGruGates);
  if (call.failed()) return;
  const Temporary gate = gate_of(state.dtype, sizes, kGruGates);
  call.fresh(iterated(state.dtype, {state, iterated(state.dtype, {gate})}));
}

// A packed sequence's sizes are data.
void lstm(Call& call) {
  if (call.overload() != "input" || call.count(1) != 2) return call.unknown();
  const Operand states[] = {call.item(1, 0), call.item(1, 1)};
  give_layers(call, states, kLstmGates);
}

void gru(Call& call) {
  if (call.overload() != "input") return call.unknown();
  give_layers(call, {&call[1], 1}, kGruGates);
}

}  // namespace slipstream::ops::infer
