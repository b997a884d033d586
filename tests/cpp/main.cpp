#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "testing.h"

namespace slipstream::testing {
namespace {

struct Test {
  std::string name;
  std::function<void()> body;
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

std::vector<std::string> notes;

bool passes(const Test& test) {
  // A test draws the same numbers whether it runs alone or with the others.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(0);
  const Threads threads(1);
  try {
    test.body();
    return true;
  } catch (const std::exception& error) {
    std::cout << "FAILED " << test.name << "\n  " << error.what() << '\n' << std::flush;
    return false;
  }
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  tests().push_back({name, body});
  return true;
}

bool add_test(const char* name, void (*body)(kernels::Isa)) {
  using kernels::Isa;
  for (const Isa isa : {Isa::Baseline, Isa::Avx2, Isa::Avx512}) {
    if (isa > kernels::best_isa()) break;
    tests().push_back({join(name, '[', name_of(isa), ']'), [=] { body(isa); }});
  }
  return true;
}

void fail(const char* file, int line, const std::string& message) {
  std::string text = join(file, ':', line, ": expected ", message);
  for (const std::string& note : notes) text += "\n  " + note;
  throw std::runtime_error(text);
}

void Note::push(std::string text) { notes.push_back(std::move(text)); }
Note::~Note() { notes.pop_back(); }

Threads::Threads(int count) : previous_(at::get_num_threads()) { at::set_num_threads(count); }
Threads::~Threads() { at::set_num_threads(previous_); }

}  // namespace slipstream::testing

int main(int argc, char** argv) {
  const std::string filter = argc > 1 ? argv[1] : "";
  int passed = 0;
  int failed = 0;
  for (const auto& test : slipstream::testing::tests()) {
    if (test.name.find(filter) == std::string::npos) continue;
    ++(slipstream::testing::passes(test) ? passed : failed);
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed == 0 && passed > 0 ? 0 : 1;
}
