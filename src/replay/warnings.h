// Turns the C++ warnings of replayed operators into Python warnings at the user's line.
#pragma once

#include <c10/util/Exception.h>

#include <span>
#include <utility>
#include <vector>

#include "runtime/program.h"
#include "trace/recording.h"

namespace slipstream::replay {

class Warnings final : public c10::WarningHandler {
 public:
  explicit Warnings(const runtime::Host& host) : host_(host) {}

  // May be called without the GIL.
  void process(const c10::Warning& warning) override { pending_.emplace_back(warning, host_.site); }

  // False with an error set, if a filter makes one of them an error.
  bool issue(std::span<const trace::Site> sites) {
    return pending_.empty() || issue_pending(sites);
  }

 private:
  bool issue_pending(std::span<const trace::Site> sites);

  const runtime::Host& host_;
  std::vector<std::pair<c10::Warning, ir::SiteId>> pending_;
};

}  // namespace slipstream::replay
