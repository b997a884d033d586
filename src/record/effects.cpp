#include "record/effects.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "exec/tensor/sigtrap.h"

namespace slipstream::record {
namespace {

// clang-format off
constexpr std::string_view kHiddenEffects[] = {
    "aten::_backward", "aten::_debug_has_internal_overlap", "aten::_fw_primal",
    "aten::_has_same_storage_numel", "aten::_lazy_clone", "aten::_make_dual", "aten::_print",
    "aten::_resize_output_", "aten::_unpack_dual", "aten::from_file", "aten::is_pinned",
    "aten::is_set_to", "aten::pin_memory", "aten::record_stream", "aten::requires_grad_",
    "aten::resize_", "aten::resize_as_", "aten::retain_grad", "aten::set_", "aten::set_data",
    "aten::storage_offset", "aten::sym_storage_offset"};
// clang-format on
static_assert(std::ranges::is_sorted(kHiddenEffects));

// Whether one of the named arguments is false, or a probability of zero.
bool switched_off(const c10::FunctionSchema& schema, Arguments arguments,
                  std::initializer_list<std::string_view> switches) {
  for (const std::string_view name : switches) {
    const std::optional<int> position = schema.argumentIndexWithName(name);
    if (!position) continue;
    const c10::IValue& value = arguments[*position];
    if (value.isBool() ? !value.toBool() : value.isDouble() && value.toDouble() == 0) return true;
  }
  return false;
}

}  // namespace

bool is_custom(const c10::OperatorHandle& op) {
  return !op.schema().name().starts_with("aten::") && !exec::is_sigtrap(op);
}

bool has_hidden_effects(const c10::OperatorHandle& op) {
  return std::ranges::binary_search(kHiddenEffects, std::string_view(op.schema().name()));
}

bool names_current_device(Arguments arguments) {
  return std::ranges::any_of(arguments, [](const c10::IValue& value) {
    if (!value.isDevice()) return false;
    const c10::Device device = value.toDevice();
    return !device.has_index() && !device.is_cpu() && !device.is_meta();
  });
}

bool draws_random_numbers(const c10::OperatorHandle& op, Arguments arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  // Dropout, attention and recurrent layers carry the tag whether or not they will draw.
  const c10::FunctionSchema& schema = op.schema();
  if (switched_off(schema, arguments, {"train", "training", "dropout", "dropout_p"})) return false;
  const bool is_dropout = schema.name() == "aten::dropout" || schema.name() == "aten::dropout_";
  return !is_dropout || !switched_off(schema, arguments, {"p"});
}

bool reads_data(const c10::OperatorHandle& op) {
  // Only a mask decides the sizes of a subscript, and `nonzero` then runs inside it.
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

bool is_composite(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  return op.hasKernelForDispatchKey(CompositeImplicitAutograd) &&
         std::ranges::none_of(
             std::array{CPU, AutogradCPU, CompositeExplicitAutograd},
             [&](c10::DispatchKey key) { return op.hasKernelForDispatchKey(key); });
}

bool ignores_layout(const c10::OperatorHandle& op, c10::function_ref<bool(std::size_t)> is_none) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::to") return is_none(schema.arguments().size() - 1);  // the format
  return schema.name() == "aten::type_as" || schema.name() == "aten::flatten" ||
         schema.name().ends_with("dropout");
}

std::vector<std::size_t> written_arguments(const c10::OperatorHandle& op, Arguments arguments) {
  const c10::FunctionSchema& schema = op.schema();
  std::vector<std::size_t> written;
  for (std::size_t position = 0; position < arguments.size(); ++position) {
    const c10::Argument& argument = schema.arguments()[position];
    const bool declared = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    // The normalisation operators update their statistics without declaring it.
    const bool statistics = argument.name().starts_with("running_") &&
                            !schema.name().ends_with("_backward") &&
                            !switched_off(schema, arguments, {"training", "use_input_stats"});
    if (declared || statistics) written.push_back(position);
  }
  return written;
}

}  // namespace slipstream::record
