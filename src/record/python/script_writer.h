// Writes the script that builds Made values, as they are at this moment of the recording.
#pragma once

#include <unordered_map>

#include "record/python/heap.h"
#include "trace/script.h"

namespace slipstream::record {

class ScriptWriter {
 public:
  // Whether other code gets what is built while the trace goes on.
  enum class Mode : std::uint8_t { Stays, Escapes };

  explicit ScriptWriter(Heap& heap, Mode mode = Mode::Stays) : heap_(heap), mode_(mode) {}

  // Where the script will leave the value. Null gives the Null operand.
  trace::Operand build(Value* value);

  // Moves the heap's buffered stores into the script. False if there were none.
  bool make_stores();

  // Lets everything built so far outlive the script. From then on, writes to it are stores. The
  // model can follow a real iterator only from the start of an epoch.
  void keep_all(bool begins_epoch);
  void keep(Value* value);

  // Gives the objects that it has made their contents.
  void fill_pending();
  trace::Script finish();
  [[nodiscard]] bool has_built_generator() const;
  // The lists, tuples, dicts and sets with at least so many items that it has built.
  [[nodiscard]] Values containers_of(std::size_t items) const;

 private:
  trace::Operand create(Value* value);
  trace::Operand create_by_maker(Value* value);
  void position(Value* iterator, trace::Operand object);
  void fill_set(Value* set, trace::Operand object);
  trace::Operand create_generator(const Frame& frame);
  void fill(Value* value);
  void fill_table(Value* value);
  std::vector<trace::Operand> build_all(const Values& values);
  trace::Operand add(trace::Action action, std::vector<trace::Operand> operands = {},
                     std::int64_t number = 0);
  trace::Operand method(PyTypeObject* type, PyObject* name);

  Heap& heap_;
  Mode mode_;
  trace::Script script_;
  std::unordered_map<Value*, trace::Operand> built_;
  Values order_;
  // A mutable object is made empty and filled later, which allows cycles.
  Values unfilled_;
};

}  // namespace slipstream::record
