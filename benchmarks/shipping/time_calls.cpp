// Times a saved program and its peer in turns, on one thread, and prints their seconds for a call:
//
//   time_calls OURS.slipstream PEER.pt|PEER.pt2 ARGUMENTS.pt
#include <ATen/Parallel.h>
#include <slipstream.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <iostream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

namespace {

using Call = std::function<void()>;

constexpr int kRounds = 15;
constexpr double kRoundSeconds = 0.05;

double seconds_of(const Call& call, int count = 1) {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0; done < count; ++done) call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

Call peer_at(const std::string& path, const std::vector<at::Tensor>& arguments) {
  if (path.ends_with(".pt2")) {
    const auto package = std::make_shared<torch::inductor::AOTIModelPackageLoader>(path);
    return [=] { package->run(arguments); };
  }
  return [=, module = torch::jit::load(path)]() mutable {
    module.forward({arguments.begin(), arguments.end()});
  };
}

}  // namespace

int main(int count, char** paths) {
  TORCH_CHECK(count == 4, "it takes three files");
  at::set_num_threads(1);
  const c10::InferenceMode inference;
  std::ifstream file(paths[3], std::ios::binary);
  const c10::IValue stored = torch::jit::pickle_load({std::istreambuf_iterator(file), {}});
  std::vector<at::Tensor> arguments;
  std::vector<slipstream_value> values;
  for (const c10::IValue& each : stored.toTupleRef().elements()) {
    const at::Tensor& tensor = arguments.emplace_back(each.toTensor());
    values.push_back({tensor.data_ptr(),
                      tensor.is_floating_point() ? SLIPSTREAM_FLOAT32 : SLIPSTREAM_INT64,
                      static_cast<std::int32_t>(tensor.dim()), tensor.sizes().data()});
  }

  slipstream_program* program = nullptr;
  const double loading = seconds_of([&] { program = slipstream_load(paths[1]); });
  const Call ours = [&] {
    slipstream_results* results = slipstream_call(program, values.data(), values.size());
    TORCH_CHECK(results != nullptr, slipstream_error());
    slipstream_free_results(results);
  };
  const double first = seconds_of(ours);
  const Call calls[] = {ours, peer_at(paths[2], arguments)};
  std::vector<double> seconds[2];
  for (int round = 0; round < kRounds; ++round) {
    for (int side = 0; side < 2; ++side) {
      const int repeats = 1 + static_cast<int>(kRoundSeconds / seconds_of(calls[side], 3));
      seconds[side].push_back(seconds_of(calls[side], repeats));
    }
  }
  for (std::vector<double>& each : seconds) std::ranges::sort(each);
  std::cout << loading << ' ' << first << ' ' << seconds[0][kRounds / 2] << ' '
            << seconds[1][kRounds / 2] << '\n';
  slipstream_free_program(program);
}
