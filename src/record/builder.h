// Writes the script that builds Made values, as they are at this moment of the recording.
#pragma once

#include <unordered_map>

#include "exec/script.h"
#include "record/heap.h"

namespace slipstream::record {

class Builder {
 public:
  // Whether other code gets what is built while the trace goes on.
  enum class Mode : std::uint8_t { Stays, Escapes };

  explicit Builder(Heap& heap, Mode mode = Mode::Stays) : heap_(heap), mode_(mode) {}

  // Where the script will leave the value. Null gives the Null operand.
  exec::Operand build(Value* value);

  // Moves the heap's buffered stores into the script. False if there were none.
  bool make_stores();

  // Lets everything built so far outlive the script. From then on, writes to it are stores.
  void keep_all();
  void keep(Value* value);
  [[nodiscard]] const std::vector<std::int32_t>& kept() const { return kept_; }

  exec::Script finish();
  // The lists, tuples, dicts and sets with at least so many items that it has built.
  [[nodiscard]] Values containers_of(std::size_t items) const;

 private:
  exec::Operand create(Value* value);
  exec::Operand create_by_maker(Value* value);
  void position(Value* iterator, exec::Operand object);
  void fill_set(Value* set, exec::Operand object);
  exec::Operand create_generator(const Frame& frame);
  void fill(Value* value);
  void fill_table(Value* value);
  void fill_pending();
  std::vector<exec::Operand> build_all(const Values& values);
  exec::Operand add(exec::Action action, std::vector<exec::Operand> operands = {},
                    std::int64_t number = 0);
  exec::Operand method(PyTypeObject* type, PyObject* name);

  Heap& heap_;
  Mode mode_;
  std::vector<std::int32_t> kept_;
  exec::Script script_;
  std::unordered_map<Value*, exec::Operand> built_;
  Values order_;
  // A mutable object is made empty and filled later, which allows cycles.
  Values unfilled_;
};

}  // namespace slipstream::record
