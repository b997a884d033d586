// Each pass alone, with the text of what it is given and of what it gives.
#include <string>
#include <vector>

#include "compile/dynamic/specialise.h"
#include "compile/passes.h"
#include "schedule_text.h"
#include "testing.h"
#include "tracer.h"

namespace slipstream::testing {
namespace {

using at::Tensor;
using compile::Schedule;
using Ints = std::vector<std::int64_t>;

Tensor ones(const Ints& sizes) { return eager("ones", {sizes}); }

// Each text begins on a line of its own.
std::string text(const ir::Graph& graph) { return "\n" + ir::to_string(graph); }
std::string text(const Schedule& schedule) { return "\n" + ScheduleText::of(schedule); }

ir::Graph simplified(ir::Graph graph) {
  compile::simplify(graph, compile::study_storages(graph));
  return graph;
}

Schedule lowered(ir::Graph graph) {
  compile::Storages storages = compile::study_storages(graph);
  return compile::lower(std::move(graph), std::move(storages));
}

Schedule fused(ir::Graph graph) {
  Schedule schedule = lowered(std::move(graph));
  compile::fuse(schedule);
  return schedule;
}

std::string groups_of(const Schedule& schedule) {
  std::string all;
  for (const compile::Group& group : compile::group(schedule))
    all += join('(', group.count, " kernels, ", group.rows, " rows)");
  return all;
}

std::string plan_of(ir::Graph graph) {
  const Schedule schedule = fused(std::move(graph));
  return "\n" + to_string(lay_out(schedule, compile::group(schedule), kernels::Isa::Baseline));
}

// ---- unroll_foreach

TEST(a_foreach_operator_becomes_one_operator_for_each_tensor) {
  Tracer t;
  const std::vector<Tensor> list = {t.input(ones({2})), t.input(ones({3}))};
  t("_foreach_mul_.ScalarList", {list, c10::List<c10::Scalar>({2, 3})});
  ir::Graph graph = t.graph({});
  EXPECT_EQ(text(graph), R"(
graph(%0: Float[2], %1: Float[3]):
  aten::_foreach_mul_.ScalarList([%0, %1], [2, 3]) writes
  return ()
)");
  compile::unroll_foreach(graph);
  EXPECT_EQ(text(graph), R"(
graph(%0: Float[2], %1: Float[3]):
  %5: Float[2] = aten::mul_.Scalar(%0, 2) writes
  %7: Float[3] = aten::mul_.Scalar(%1, 3) writes
  return ()
)");
}

TEST(a_foreach_operator_with_no_ordinary_form_stays) {
  Tracer t;
  const std::vector<Tensor> list = {t.input(ones({2}))};
  t("_foreach_maximum_.Scalar", {list, 2});
  ir::Graph graph = t.graph({});
  compile::unroll_foreach(graph);
  EXPECT_EQ(text(graph), R"(
graph(%0: Float[2]):
  aten::_foreach_maximum_.Scalar([%0], 2) writes
  return ()
)");
}

// ---- admit_generators and study_inputs

TEST(a_random_operator_is_given_a_place_for_a_generator) {
  Tracer t;
  ir::Graph graph = t.graph({t("rand", {Ints{2}})});
  EXPECT_EQ(text(graph), R"(
graph():
  %5: Float[2] = aten::rand([2], None, None, None, None) draws
  return (%5)
)");
  EXPECT(compile::admit_generators(graph).empty());
  EXPECT_EQ(text(graph), R"(
graph():
  %5: Float[2] = aten::rand.generator([2], None, None, None, None, None) draws
  return (%5)
)");
}

TEST(a_random_operator_that_takes_no_generator_is_an_obstacle) {
  Tracer t;
  ir::Graph graph = t.graph({t("dropout", {t.input(ones({2})), 0.5, true})});
  const std::vector<ir::Node> obstacles = compile::admit_generators(graph);
  EXPECT_EQ(obstacles.size(), 1U);
  EXPECT(obstacles[0].op == ops::Operator::named("dropout"));
}

TEST(a_write_through_data_counts_no_version) {
  Tracer t;
  const Tensor a = t.input(ones({4}));
  const Tensor b = t.input(ones({4}));
  const Tensor c = t.input(ones({4}));
  t("add_.Tensor", {t("add_.Tensor", {t("view", {a, Ints{4}}), c}), c});
  t("add_.Tensor", {t("data", {b}), c});
  std::string found;
  for (const runtime::TransactionInput& input : compile::study_inputs(t.graph({})))
    found += join(input.written ? "written " : "read ", input.versions, "; ");
  EXPECT_EQ(found, "written 2; written 0; read 0; ");
}

// ---- simplify

TEST(repeated_work_is_done_once) {
  Tracer t;
  const Tensor x = t.input(ones({4}));
  const Tensor first = t("sin", {x});
  const ir::Graph graph = t.graph({t("mul.Tensor", {first, t("sin", {x})})});
  EXPECT_EQ(text(graph), R"(
graph(%0: Float[4]):
  %1: Float[4] = aten::sin(%0)
  %2: Float[4] = aten::sin(%0)
  %3: Float[4] = aten::mul.Tensor(%1, %2)
  return (%3)
)");
  EXPECT_EQ(text(simplified(graph)), R"(
graph(%0: Float[4]):
  %1: Float[4] = aten::sin(%0)
  %3: Float[4] = aten::mul.Tensor(%1, %1)
  return (%3)
)");
}

TEST(work_on_constants_is_done_ahead) {
  Tracer t;
  const Tensor x = t.input(ones({4}));
  const ir::Graph graph = t.graph({t("mul.Tensor", {x, t("cos", {t("ones", {Ints{4}})})})});
  EXPECT_EQ(text(graph), R"(
graph(%0: Float[4]):
  %6: Float[4] = aten::ones([4], None, None, None, None)
  %7: Float[4] = aten::cos(%6)
  %8: Float[4] = aten::mul.Tensor(%0, %7)
  return (%8)
)");
  EXPECT_EQ(text(simplified(graph)), R"(
graph(%0: Float[4]):
  %8: Float[4] = aten::mul.Tensor(%0, literal Float[4])
  return (%8)
)");
}

TEST(work_is_repeated_after_a_write_to_its_operand) {
  Tracer t;
  const Tensor x = t("neg", {t.input(ones({4}))});
  const Tensor first = t("sin", {x});
  t("neg_", {t("view", {x, Ints{4}})});
  const ir::Graph graph = t.graph({t("mul.Tensor", {first, t("sin", {x})})});
  EXPECT_EQ(text(simplified(graph)), R"(
graph(%0: Float[4]):
  %1: Float[4] = aten::neg(%0)
  %2: Float[4] = aten::sin(%1)
  %4: Float[4] = aten::view(%1, [4])
  %5: Float[4] = aten::neg_(%4) writes
  %6: Float[4] = aten::sin(%1)
  %7: Float[4] = aten::mul.Tensor(%2, %6)
  return (%7)
)");
}

// ---- lower

TEST(a_view_becomes_an_offset_and_strides) {
  Tracer t;
  const Tensor rest = t("slice.Tensor", {t.input(ones({3, 4})), 1, 1});
  const ir::Graph graph = t.graph({t("exp", {rest})});
  EXPECT_EQ(text(graph), R"(
graph(%0: Float[3, 4]):
  %5: Float[3, 3] strides[4, 1] = aten::slice.Tensor(%0, 1, 1, None, 1)
  %6: Float[3, 3] = aten::exp(%5)
  return (%6)
)");
  EXPECT_EQ(text(lowered(graph)), R"(
view aten::slice.Tensor
%6 = Exp of %0+1[3:4 3:1]
)");
}

TEST(a_composite_becomes_several_kernels) {
  Tracer t;
  const ir::Graph graph = t.graph({t("softmax.int", {t.input(ones({3, 4})), 1})});
  EXPECT_EQ(text(graph), R"(
graph(%0: Float[3, 4]):
  %3: Float[3, 4] = aten::softmax.int(%0, 1, None)
  return (%3)
)");
  EXPECT_EQ(text(lowered(graph)), R"(
t2 = reduce Max of %0
t3 = Sub of %0, t2[3:1 4:0]
t4 = Exp of t3
t5 = reduce Sum of t4
t6 = Div of t5
%3 = Mul of t4, t6[3:1 4:0]
)");
}

TEST(an_operator_without_a_rule_stays_a_call) {
  Tracer t;
  const ir::Graph graph = t.graph({t("neg", {t("lgamma", {t.input(ones({4}))})})});
  EXPECT_EQ(text(lowered(graph)), R"(
call aten::lgamma
%2 = Neg of %1
)");
}

// ---- defer_writes

TEST(a_write_to_an_input_waits_for_what_may_fail) {
  Tracer t;
  const Tensor state = t.input(ones({4}));
  const Tensor x = t.input(ones({4}));
  t("add_.Tensor", {state, x});
  Schedule schedule = lowered(t.graph({t("lgamma", {x})}));
  EXPECT_EQ(text(schedule), R"(
%0 = Add of %0, %1
call aten::lgamma
)");
  EXPECT(compile::defer_writes(schedule).empty());
  EXPECT_EQ(text(schedule), R"(
call aten::lgamma
%0 = Add of %0, %1
)");
}

TEST(a_write_that_a_call_depends_on_goes_to_a_shadow) {
  Tracer t;
  const Tensor state = t("neg_", {t.input(ones({4}))});
  Schedule schedule = lowered(t.graph({t("lgamma", {t("exp", {state})})}));
  EXPECT_EQ(text(schedule), R"(
%0 = Neg of %0
%2 = Exp of %0
call aten::lgamma
)");
  EXPECT(compile::defer_writes(schedule).empty());
  EXPECT_EQ(text(schedule), R"(
t5 = Load of %0
t5 = Neg of t5
%2 = Exp of t5
call aten::lgamma
%0 = Load of t5
)");
}

TEST(a_write_without_a_kernel_is_an_obstacle) {
  Tracer t;
  t("lgamma_", {t.input(ones({4}))});
  Schedule schedule = lowered(t.graph({}));
  const std::vector<ir::Node> obstacles = compile::defer_writes(schedule);
  EXPECT_EQ(obstacles.size(), 1U);
  EXPECT(obstacles[0].op == ops::Operator::named("lgamma_"));
}

// ---- absorb

TEST(a_convolution_takes_in_the_bounds_that_follow_it) {
  Tracer t;
  const Tensor x = t.input(ones({1, 2, 3, 3}));
  const Tensor y = t("conv2d", {x, t.input(ones({2, 2, 1, 1}))});
  Schedule schedule = lowered(t.graph({t("relu6", {y})}));
  EXPECT_EQ(text(schedule), R"(
%7 = convolution from -inf to inf of %0, %1
t4 = AtLeast of %7
%8 = AtMost of t4
)");
  compile::absorb(schedule);
  EXPECT_EQ(text(schedule), R"(
%8 = convolution from 0 to 6 of %0, %1
)");
}

TEST(a_convolution_whose_result_is_returned_takes_in_nothing) {
  Tracer t;
  const Tensor x = t.input(ones({1, 2, 3, 3}));
  const Tensor y = t("conv2d", {x, t.input(ones({2, 2, 1, 1}))});
  Schedule schedule = lowered(t.graph({y, t("relu", {y})}));
  compile::absorb(schedule);
  EXPECT_EQ(text(schedule), R"(
%7 = convolution from -inf to inf of %0, %1
%8 = AtLeast of %7
)");
}

// ---- fuse

TEST(pointwise_kernels_become_one_loop_and_unused_ones_go) {
  Tracer t;
  const Tensor x = t.input(ones({4}));
  t("cos", {x});
  const ir::Graph graph = t.graph({t("tanh", {t("mul.Tensor", {t("sin", {x}), x})})});
  EXPECT_EQ(text(lowered(graph)), R"(
%1 = Cos of %0
%2 = Sin of %0
%3 = Mul of %2, %0
%4 = Tanh of %3
)");
  EXPECT_EQ(text(fused(graph)), R"(
%4 = loop Sin Mul Tanh of %0
)");
}

TEST(a_result_that_is_read_in_another_order_is_stored) {
  Tracer t;
  const Tensor y = t("sin", {t.input(ones({3, 3}))});
  const ir::Graph graph = t.graph({t("add.Tensor", {y, t("t", {y})})});
  EXPECT_EQ(text(lowered(graph)), R"(
%1 = Sin of %0
view aten::t
%4 = Add of %1, %1[3:1 3:3]
)");
  EXPECT_EQ(text(fused(graph)), R"(
%1 = loop Sin of %0
%4 = loop Add of %1, %1[3:1 3:3]
)");
}

// ---- group

TEST(large_loops_and_reductions_form_a_band) {
  const auto softmax = [](std::int64_t rows) {
    Tracer t;
    return fused(t.graph({t("log_softmax.int", {t.input(ones({rows, 128})), 1})}));
  };
  EXPECT_EQ(text(softmax(256)), R"(
t2 = reduce Max of %0
t3, t4 = loop Sub Exp of %0, t2[256:1 128:0]
t5 = reduce Sum of t4
t6 = loop Log of t5
%3 = loop Sub of t3, t6[256:1 128:0]
)");
  EXPECT_EQ(groups_of(softmax(256)), "(5 kernels, 256 rows)");
  EXPECT_EQ(compile::group(softmax(2)).size(), 5U);
}

TEST(a_loop_becomes_the_epilogue_of_a_product) {
  Tracer t;
  const Tensor x = t.input(ones({128, 128}));
  const Schedule schedule = fused(t.graph({t("tanh", {t("mm", {x, x})})}));
  EXPECT_EQ(text(schedule), R"(
%1 = matmul of %0, %0
%2 = loop Tanh of %1
)");
  EXPECT_EQ(groups_of(schedule), "(2 kernels, 0 rows)");
}

// ---- lay_out

TEST(the_arena_holds_only_what_is_alive_at_once) {
  Tracer t;
  const Tensor x = t.input(ones({8, 8}));
  Tensor y = x;
  for (int i = 0; i < 5; ++i) y = t("mm", {y, x});
  EXPECT_EQ(plan_of(t.graph({y})), R"(
plan(baseline, 512 bytes of arena):
  matmul 1 x [8, 8] @ [8, 8]
  matmul 1 x [8, 8] @ [8, 8]
  matmul 1 x [8, 8] @ [8, 8]
  matmul 1 x [8, 8] @ [8, 8]
  allocate Float[8, 8]
  matmul 1 x [8, 8] @ [8, 8]
)");
}

TEST(what_a_call_reads_is_a_real_tensor) {
  Tracer t;
  const ir::Graph graph = t.graph({t("lgamma", {t("exp", {t.input(ones({2, 3}))})})});
  EXPECT_EQ(plan_of(graph), R"(
plan(baseline, 0 bytes of arena):
  allocate Float[2, 3]
  loop [6] Load Exp Store
  call aten::lgamma
)");
}

// ---- specialise

TEST(a_size_becomes_a_constant_and_a_check_of_it_is_decided) {
  Tracer t;
  ir::Graph graph = t.graph({t("mul.Scalar", {t.input(ones({2})), 2})});
  for (ir::Value& value : graph.values) value.type.dynamic = value.kind == ir::ValueKind::Tensor;
  const ir::ValueId size = graph.add({.kind = ir::ValueKind::Scalar, .number = 0});
  graph.nodes[0].inputs[1] = size;
  graph.nodes.insert(graph.nodes.begin(), {.kind = ir::NodeKind::Compute,
                                           .inputs = {graph.inputs[0], graph.add_constant(0)},
                                           .outputs = {size}});
  graph.nodes[1].derivable = graph.nodes[1].varies = true;
  const auto specialised = [&](std::int64_t length) {
    const at::Tensor x = ones({length});
    const runtime::Shape shape{x.sizes(), x.strides()};
    return compile::specialise(graph, {.inputs = {&shape, 1}});
  };
  EXPECT_EQ(text(graph), R"(
graph(%0: Float[2] or other sizes):
  %3 = size(%0, 0)
  %2: Float[2] or other sizes = aten::mul.Scalar(%0, %3)
  return (%2)
)");
  EXPECT_EQ(text(specialised(5).graph.value_or(ir::Graph())), R"(
graph(%0: Float[5]):
  %2: Float[5] = aten::mul.Scalar(%0, 5)
  return (%2)
)");
  graph.nodes.push_back({.kind = ir::NodeKind::Check, .inputs = {size, graph.add_constant(5)}});
  EXPECT(specialised(5).graph.has_value());
  EXPECT(specialised(6).misfit.has_value());
}

}  // namespace

}  // namespace slipstream::testing
