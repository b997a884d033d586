// Runs the policy that save_policy.py saves, without Python:
//
//   act policy.slipstream 0.1 -0.2 0.3 0.4
#include <slipstream.h>

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <span>
#include <vector>

int main(int count, char** arguments) {
  if (count < 2) {
    std::cerr << "usage: act FILE NUMBER...\n";
    return 2;
  }
  std::vector<float> observation;
  for (const char* each : std::span(arguments + 2, count - 2))
    observation.push_back(std::strtof(each, nullptr));
  const std::int64_t sizes[] = {1, std::ssize(observation)};
  const slipstream_value given{observation.data(), SLIPSTREAM_FLOAT32, 2, sizes};

  slipstream_program* policy = slipstream_load(arguments[1]);
  slipstream_results* results = policy != nullptr ? slipstream_call(policy, &given, 1) : nullptr;
  if (results == nullptr) {
    std::cerr << slipstream_error() << '\n';
    return 1;
  }
  const slipstream_value& actions = slipstream_values(results, nullptr)[0];
  for (const float each : std::span(static_cast<const float*>(actions.data), actions.sizes[1]))
    std::cout << each << '\n';
  slipstream_free_results(results);
  slipstream_free_program(policy);
}
