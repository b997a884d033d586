#include "ops/operator.h"

#include <algorithm>
#include <array>
#include <optional>

namespace slipstream::ops {
namespace {

constexpr std::string_view kNamespace = "aten::";
constexpr Row kNoRow;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_statistic(const c10::Argument& argument) { return argument.name().starts_with("running_"); }

Traits traits_by_schema(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::vector<c10::Argument>& arguments = schema.arguments();
  const auto when = [](bool condition, Trait trait) { return condition ? trait : Pure; };
  Traits traits = schema.name().starts_with(kNamespace) ? Builtin : Custom;
  for (const at::Tag tag : op.getTags()) {
    traits |= when(tag == at::Tag::nondeterministic_seeded, Seeded) |
              when(tag == at::Tag::data_dependent_output, ReadsData) |
              when(tag == at::Tag::dynamic_output_shape, ReadsData) |
              when(tag == at::Tag::pointwise, Pointwise) |
              when(tag == at::Tag::inplace_view, Reshapes);
  }
  return traits |
         when(schema.name().ends_with('_') && !arguments.empty() && is_written(arguments[0]),
              InPlace) |
         when(schema.name().starts_with("aten::_foreach_"), Foreach) |
         when(!schema.name().ends_with("_backward") && std::ranges::any_of(arguments, is_statistic),
              Statistics);
}

const Row& row_for(const c10::FunctionSchema& schema) {
  std::string_view name = schema.name();
  if (name.starts_with(kNamespace)) name.remove_prefix(kNamespace.size());
  const Row* row = nullptr;
  if (!schema.overload_name().empty())
    row = row_named(std::string(name) + '.' + schema.overload_name());
  if (row == nullptr) row = row_named(name);
  if (row == nullptr && name.ends_with('_')) row = row_named(name.substr(0, name.size() - 1));
  return row != nullptr ? *row : kNoRow;
}

// Whether one of the named arguments is false, or a probability of zero.
bool switched_off(const c10::FunctionSchema& schema, Arguments arguments,
                  std::initializer_list<std::string_view> switches) {
  return std::ranges::any_of(switches, [&](std::string_view name) {
    const std::optional<int> position = schema.argumentIndexWithName(name);
    if (!position) return false;
    const c10::IValue& value = arguments[*position];
    return value.isBool() ? !value.toBool() : value.isDouble() && value.toDouble() == 0;
  });
}

}  // namespace

Operator::Operator(const c10::OperatorHandle& handle)
    : handle_(handle),
      row_(&row_for(handle.schema())),
      traits_((traits_by_schema(handle) & ~row_->lacks) | row_->traits) {}

std::optional<Operator> Operator::find(std::string_view name) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  const std::optional<c10::OperatorHandle> found = c10::Dispatcher::singleton().findSchema(
      {std::string(kNamespace).append(name.substr(0, dot)),
       std::string(name.substr(std::min(dot + 1, name.size())))});
  return found ? std::optional(Operator(*found)) : std::nullopt;
}

Operator Operator::named(std::string_view name) {
  const std::optional<Operator> found = find(name);
  if (!found) throw std::logic_error(c10::str("ATen has no operator ", name));
  return *found;
}

std::string Operator::name() const { return c10::toString(handle_.operator_name()); }

bool Operator::is_composite() const {
  using enum c10::DispatchKey;
  return handle_.hasKernelForDispatchKey(CompositeImplicitAutograd) &&
         std::ranges::none_of(
             std::array{CPU, AutogradCPU, CompositeExplicitAutograd},
             [&](c10::DispatchKey key) { return handle_.hasKernelForDispatchKey(key); });
}

Operator Operator::under(Autocast autocast) const {
  Operator changed = *this;
  changed.row_ = &kNoRow;
  changed.autocast_ = autocast;
  return changed;
}

// Dropout, attention and recurrent layers are seeded whether or not they will draw.
bool Operator::draws(Arguments arguments) const {
  return is(Seeded) &&
         !switched_off(schema(), arguments, {"train", "training", "dropout", "dropout_p"}) &&
         !(is(Dropout) && switched_off(schema(), arguments, {"p"}));
}

std::vector<std::size_t> Operator::written(Arguments arguments) const {
  const bool trains =
      is(Statistics) && !switched_off(schema(), arguments, {"training", "use_input_stats"});
  std::vector<std::size_t> positions;
  for (std::size_t position = 0; position < arguments.size(); ++position) {
    const c10::Argument& argument = schema().arguments()[position];
    if (is_written(argument) || (trains && is_statistic(argument))) positions.push_back(position);
  }
  return positions;
}

bool Operator::ignores_layout(c10::function_ref<bool(std::size_t)> is_none) const {
  if (!is(IgnoresLayout)) return false;
  const std::optional<int> format = schema().argumentIndexWithName("memory_format");
  return !format || is_none(*format);
}

const Known& known() {
  static const Known operators;
  return operators;
}

}  // namespace slipstream::ops
