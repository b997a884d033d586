// What Python sees of the audit and of the table, as `torch.ops.type_checks`.
#include <torch/csrc/utils/schema_info.h>
#include <torch/library.h>

#include <algorithm>

#include "audit.h"

namespace slipstream::checks {
namespace {

using Names = std::vector<std::string>;

constexpr std::pair<ops::Trait, const char*> kTraitNames[] = {
    {ops::View, "View"},       {ops::Seeded, "Seeded"},           {ops::InPlace, "InPlace"},
    {ops::Foreach, "Foreach"}, {ops::CutsHistory, "CutsHistory"}, {ops::Dropout, "Dropout"},
};

Account& account_named(const std::string& name) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  return Audit::get().account_of(
      {name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
}

Names row_names() {
  Names names;
  for (const ops::Row& row : ops::rows()) names.emplace_back(row.name);
  return names;
}

// The name of its row, whether that has a type function, and some of its traits.
std::tuple<std::string, bool, Names> row_of(const std::string& name) {
  const ops::Operator& op = account_named(name).op;
  Names traits;
  for (const auto& [trait, word] : kTraitNames) {
    if (op.is(trait)) traits.emplace_back(word);
  }
  return {std::string(op.row().name), op.row().infer != nullptr, traits};
}

// Where the table and SchemaInfo differ on a call whose switches are all on, or all off.
Names differences_from_oracle(const std::string& name, bool switched_on) {
  const ops::Operator& op = account_named(name).op;
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  torch::utils::SchemaInfo oracle(op.schema());
  std::vector<c10::IValue> values;
  for (const c10::Argument& formal : formals) {
    const bool is_switch = formal.type()->kind() == c10::TypeKind::BoolType;
    values.push_back(is_switch ? c10::IValue(switched_on) : c10::IValue());
    if (is_switch) oracle.addArgumentValue(formal.name(), switched_on);
  }
  const ops::Arguments arguments = arguments_of(values);
  const std::vector<std::size_t> written = op.written(arguments);
  Names differences;
  for (std::size_t position = 0; position < formals.size(); ++position) {
    const bool writes = std::ranges::count(written, position) != 0;
    // Taking statistics for written is safe, and the oracle knows only some of those that are.
    if (oracle.is_mutable({c10::SchemaArgType::input, position})
            ? !writes
            : writes && !op.is(ops::Statistics))
      differences.push_back("writes " + formals[position].name());
  }
  // The oracle knows of fewer switches that stop an operator from drawing.
  const bool draws = op.draws(arguments);
  if (switched_on ? draws != oracle.is_nondeterministic() : draws && !oracle.is_nondeterministic())
    differences.emplace_back("draws");
  if (op.is(ops::View) && !formals.back().is_out() &&
      !oracle.may_contain_alias({c10::SchemaArgType::input, 0}, {c10::SchemaArgType::output, 0}))
    differences.emplace_back("aliases");
  return differences;
}

// For each overload that ran: known, raises, unknown, odd, nanoseconds, and a call that was
// unknown.
std::tuple<Names, std::vector<std::vector<double>>, Names> take_tallies(const std::string& which) {
  static const std::map<std::string, Tally Account::*> members = {
      {"outermost", &Account::outermost},
      {"parts", &Account::parts},
      {"inner", &Account::inner},
      {"varied", &Account::varied}};
  Names names;
  std::vector<std::vector<double>> figures;
  Names examples;
  for (auto& [name, account] : Audit::get().accounts) {
    const Tally tally = std::exchange(account.*members.at(which), {});
    if (tally.known + tally.raises + tally.unknown == 0) continue;
    names.push_back(name);
    figures.push_back({static_cast<double>(tally.known), static_cast<double>(tally.raises),
                       static_cast<double>(tally.unknown), static_cast<double>(tally.odd),
                       tally.nanoseconds});
    examples.push_back(tally.unknown_example);
  }
  return {names, figures, examples};
}

}  // namespace

TORCH_LIBRARY(type_checks, library) {
  library.def("row_names", row_names);
  library.def("row_of", row_of);
  library.def("differences_from_oracle", differences_from_oracle);
  library.def("start", [](bool times) {
    Audit::get().times = times;
    Audit::get().start();
  });
  library.def("stop", [] { Audit::get().stop(); });
  library.def("settle", [](const std::string& message) { Audit::get().settle(message); });
  library.def("vary", [](const std::string& name, std::int64_t seed, std::int64_t count) {
    run_variations(account_named(name), seed, count);
  });
  library.def("take_faults", [] { return std::exchange(Audit::get().faults, {}); });
  library.def("take_tallies", take_tallies);
}

}  // namespace slipstream::checks
