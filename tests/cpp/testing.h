// A small test harness. `slipstream_tests [text]` runs the tests whose names contain the text.
//
//   TEST(sum_of_nothing_is_zero) { EXPECT_EQ(sum({}), 0); }
//
//   TEST_EACH_ISA(scale_keeps_nan) {
//     const testing::Note note("count ", count);
//     EXPECT(std::isnan(scale(isa, ...)));
//   }
#pragma once

#include <sstream>
#include <string>

#include "kernels/isa.h"

namespace slipstream::testing {

bool add_test(const char* name, void (*body)());
// Adds one test for each instruction set that this processor runs.
bool add_test(const char* name, void (*body)(kernels::Isa));

// Ends the running test, by throwing.
[[noreturn]] void fail(const char* file, int line, const std::string& message);

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// While it lives, its text is added to any failure.
class Note {
 public:
  template <class... Parts>
  explicit Note(const Parts&... parts) {
    push(join(parts...));
  }
  Note(const Note&) = delete;
  Note& operator=(const Note&) = delete;
  ~Note();

 private:
  static void push(std::string text);
};

// While it lives, PyTorch uses this many threads. Tests start with one.
class Threads {
 public:
  explicit Threads(int count);
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads();

 private:
  int previous_;
};

}  // namespace slipstream::testing

#define SLIPSTREAM_TEST(name, ...)                                                    \
  static void test_##name(__VA_ARGS__);                                               \
  static const bool added_##name = slipstream::testing::add_test(#name, test_##name); \
  static void test_##name(__VA_ARGS__)

#define TEST(name) SLIPSTREAM_TEST(name, void)

// The body sees the instruction set as `isa`.
#define TEST_EACH_ISA(name) SLIPSTREAM_TEST(name, slipstream::kernels::Isa isa)

#define EXPECT(...) \
  ((__VA_ARGS__) ? void() : slipstream::testing::fail(__FILE__, __LINE__, #__VA_ARGS__))

#define SLIPSTREAM_EXPECT_THAT(left, op, right)                                         \
  [](const auto& a, const auto& b) {                                                    \
    if (a op b) return;                                                                 \
    slipstream::testing::fail(                                                          \
        __FILE__, __LINE__,                                                             \
        slipstream::testing::join(#left " " #op " " #right, ", with ", a, " and ", b)); \
  }(left, right)

// These print both sides when they fail.
#define EXPECT_EQ(left, right) SLIPSTREAM_EXPECT_THAT(left, ==, right)
#define EXPECT_LE(left, right) SLIPSTREAM_EXPECT_THAT(left, <=, right)
