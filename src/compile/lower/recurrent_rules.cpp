// Recurrent layers and their cells, unrolled into products and loops.
#include <vector>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using enum kernels::Op;

// A plan takes time and memory to make for each step.
constexpr std::int64_t kMostSteps = 512;

// Each is [batch, width]. Only an LSTM has a `cell`.
struct State {
  Array hidden;
  Array cell;
};

struct Weights {
  Array input;
  Array hidden;
  Array input_bias;
  Array hidden_bias;
};

// Takes what the input and the hidden state each add to the gates.
using Cell = State (*)(Builder& b, const Array& from_input, const Array& from_hidden,
                       const State& state);

Array gate(const Array& gates, const State& state, std::int64_t index) {
  const std::int64_t width = state.hidden.sizes.back();
  return gates.narrow(-1, index * width, width);
}

// ATen cuts whatever it is given into that many gates, and broadcasts them.
void require_gates(Builder& b, const Array& from_input, const Array& from_hidden,
                   const State& state, std::int64_t count) {
  const c10::DimVector& sizes = state.hidden.sizes;
  b.require(from_input.has_sizes({sizes.front(), count * sizes.back()}) &&
            from_hidden.has_sizes(from_input.sizes));
}

State lstm(Builder& b, const Array& from_input, const Array& from_hidden, const State& state) {
  require_gates(b, from_input, from_hidden, state, 4);
  const auto opened = [&](kernels::Op function, std::int64_t index) {
    return b.map(function,
                 {b.map(Add, {gate(from_input, state, index), gate(from_hidden, state, index)})});
  };
  const Array kept = b.map(Mul, {opened(Sigmoid, 1), state.cell});
  const Array cell = b.map(Add, {kept, b.map(Mul, {opened(Sigmoid, 0), opened(Tanh, 2)})});
  return {b.map(Mul, {opened(Sigmoid, 3), b.map(Tanh, {cell})}), cell};
}

State gru(Builder& b, const Array& from_input, const Array& from_hidden, const State& state) {
  require_gates(b, from_input, from_hidden, state, 3);
  const auto opened = [&](std::int64_t index) {
    return b.map(Sigmoid,
                 {b.map(Add, {gate(from_input, state, index), gate(from_hidden, state, index)})});
  };
  const Array recalled = b.map(Mul, {gate(from_hidden, state, 2), opened(0)});
  const Array fresh = b.map(Tanh, {b.map(Add, {gate(from_input, state, 2), recalled})});
  return {b.map(Add, {b.map(Mul, {b.map(Sub, {state.hidden, fresh}), opened(1)}), fresh})};
}

Array project(Builder& b, const Array& x, const Array& weight, const Array& bias) {
  for (const Array* array : {&x, &weight, &bias}) b.require(array->dtype == at::kFloat);
  b.require(weight.rank() == 2);
  return multiply_matrices(b, x, weight.transposed(), bias.is_number() ? bias : b.row_major(bias));
}

// False for an LSTM with projections.
bool read_state(Builder& b, State& state) {
  if (b.result_count() == 1 + (b.has("params") ? 1 : 0)) {
    state.hidden = b.input("hx");
    return b.accepted();
  }
  const std::vector<Array> both = b.inputs("hx");
  if (!b.require(both.size() == 2 && both[0].sizes == both[1].sizes)) return false;
  state = {both[0], both[1]};
  return b.require(state.cell.dtype == at::kFloat);
}

template <Cell Step>
void cell(Builder& b) {
  State state;
  if (!read_state(b, state)) return;
  const auto bias = [&](std::string_view name) { return b.has(name) ? b.input(name) : Array(); };
  const Array x = b.input("input");
  if (!b.require(x.rank() == 2 && state.hidden.rank() == 2)) return;
  const State next = Step(b, project(b, x, b.input("w_ih"), bias("b_ih")),
                          project(b, state.hidden, b.input("w_hh"), bias("b_hh")), state);
  if (b.result_count() > 1) b.copy(next.cell, b.result(1));
  b.finish(next.hidden);
}

// `x` and `out` have their steps along `time`.
template <Cell Step>
State run_steps(Builder& b, const Array& x, const Weights& weights, State state, const Array& out,
                std::int64_t time, bool backwards) {
  const Array from_inputs = project(b, x, weights.input, weights.input_bias);
  if (!b.accepted()) return state;
  const std::int64_t steps = x.sizes[time];
  for (std::int64_t step = 0; step < steps && b.accepted(); ++step) {
    const auto now = [&](const Array& array) {
      return array.narrow(time, backwards ? steps - 1 - step : step, 1).squeeze(time);
    };
    state = Step(b, now(from_inputs), project(b, state.hidden, weights.hidden, weights.hidden_bias),
                 state);
    b.copy(state.hidden, now(out), true);
  }
  return state;
}

template <Cell Step>
void layers(Builder& b) {
  State first;
  // The other overload takes packed sequences.
  if (!b.require(b.has("input")) || !read_state(b, first)) return;
  if (!b.require(first.hidden.rank() == 3)) return;
  b.require(b.number("train", 1) == 0 || b.number("dropout", 1) == 0);
  Array x = b.input("input");
  const std::vector<Array> parameters = b.inputs("params");
  const std::int64_t runs = first.hidden.sizes[0];
  const std::int64_t directions = b.number("bidirectional", 0) != 0 ? 2 : 1;
  const std::int64_t time = b.number("batch_first", 0) != 0 ? 1 : 0;
  const std::int64_t each = b.number("has_biases", 0) != 0 ? 4 : 2;
  if (!b.require(x.rank() == 3 && std::ssize(parameters) == runs * each &&
                 runs == directions * b.constant("num_layers").toInt() &&
                 runs * x.sizes[time] <= kMostSteps)) {
    return;
  }
  for (std::int64_t run = 0; run < runs;) {
    const Array out = run + directions == runs ? b.result() : b.temporary(b.result().sizes);
    for (std::int64_t direction = 0; direction < directions; ++direction, ++run) {
      const Array* own = &parameters[run * each];
      const Weights weights =
          each == 4 ? Weights{own[0], own[1], own[2], own[3]} : Weights{own[0], own[1]};
      const auto of_run = [&](const Array& all) {
        return all.is_number() ? all : all.narrow(0, run, 1).squeeze(0);
      };
      const State start{of_run(first.hidden), of_run(first.cell)};
      const State last =
          run_steps<Step>(b, x, weights, start, gate(out, start, direction), time, direction == 1);
      b.copy(last.hidden, of_run(b.result(1)), true);
      if (b.result_count() > 2) b.copy(last.cell, of_run(b.result(2)), true);
    }
    x = out;
  }
}

constexpr Rule kRecurrentRules[] = {
    {"lstm_cell", cell<lstm>},
    {"gru_cell", cell<gru>},
    {"lstm", layers<lstm>},
    {"gru", layers<gru>},
};

}  // namespace

std::span<const Rule> recurrent_rules() { return kRecurrentRules; }

}  // namespace slipstream::compile
