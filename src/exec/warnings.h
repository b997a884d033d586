// Turns the C++ warnings of replayed operators into Python warnings at the user's line.
#pragma once

#include <c10/util/Exception.h>

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "exec/recording.h"
#include "exec/tensor/program.h"

namespace slipstream::exec {

// As Python shows it.
std::string text_of(const c10::Warning& warning);
bool is_deprecation(const c10::Warning& warning);

class Warnings final : public c10::WarningHandler {
 public:
  explicit Warnings(const Host& host) : host_(host) {}

  // May be called without the GIL.
  void process(const c10::Warning& warning) override { pending_.emplace_back(warning, host_.site); }

  // False with an error set, if a filter makes one of them an error.
  bool issue(std::span<const Site> sites) { return pending_.empty() || issue_pending(sites); }

 private:
  bool issue_pending(std::span<const Site> sites);

  const Host& host_;
  std::vector<std::pair<c10::Warning, ir::SiteId>> pending_;
};

}  // namespace slipstream::exec
