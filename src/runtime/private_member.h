// Names a private member of one of PyTorch's classes, where no public function gives its address.
// The compiler works out the layout, so a PyTorch that lacks the member fails to build.
#pragma once

// Defines `name()`, which gives the pointer to `member`. An explicit instantiation is the one place
// where C++ checks no access.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SLIPSTREAM_PRIVATE_MEMBER(name, member)       \
  constexpr auto name();                              \
  template <auto kPointer>                            \
  struct name##_giver {                               \
    friend constexpr auto name() { return kPointer; } \
  };                                                  \
  template struct name##_giver<&member>
// NOLINTEND(bugprone-macro-parentheses)
