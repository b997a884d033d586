// What a report says of a kernel. Including this costs no PyTorch header.
#pragma once

#include <string>
#include <vector>

#include "ir/ids.h"

namespace slipstream::runtime {

struct KernelText {
  std::string text;               // the operators that it stands for, and its own steps
  std::vector<ir::SiteId> sites;  // of those operators
  bool is_boxed = false;          // it is no kernel of ours, and the text is its operator's name
};

}  // namespace slipstream::runtime
