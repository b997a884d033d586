// Random numbers that count as drawn only once they are committed.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/MT19937RNGEngine.h>

#include <optional>

namespace slipstream::runtime {

// A private copy of the CPU's default generator.
class Draws {
 public:
  Draws();

  [[nodiscard]] const at::Generator& generator() const { return copy_; }
  // Gives its state to the default generator, unless that has changed since it was copied.
  bool commit();

 private:
  struct State {
    at::mt19937 engine;
    std::optional<float> next_float;
    std::optional<double> next_double;

    static State of(const at::Generator& generator);
    void give_to(const at::Generator& generator) const;
  };

  at::Generator copy_;
  State before_;
};

}  // namespace slipstream::runtime
