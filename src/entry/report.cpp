#include "entry/report.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "cpython/errors.h"
#include "cpython/lists.h"
#include "entry/callees.h"
#include "guards/wording.h"

namespace slipstream::entry {

using cpython::Ref;

namespace {

// A new reference, for the "N" of Py_BuildValue.
PyObject* str(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the size
  return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
}

template <class Range, class Convert>
PyObject* list(const Range& range, Convert convert) {
  return cpython::list_of(range, [&](const auto& each) { return Ref::steal(convert(each)); })
      .release();
}

PyObject* place_data(const trace::Place& place) {
  return list(place,
              [](const auto& line) { return Py_BuildValue("Oi", line.first.get(), line.second); });
}

trace::Place user_place(const trace::Site& site) {
  const trace::Site outer{site.user_code, site.user_unit};
  return place_of(&outer);
}

PyObject* kernel_data(const runtime::KernelText& kernel, const trace::Recording& recording) {
  trace::Place lines;
  for (const ir::SiteId site : kernel.sites) {
    std::ranges::move(user_place(recording.sites[site]), std::back_inserter(lines));
  }
  return Py_BuildValue("NN", str(kernel.text), place_data(lines));
}

PyObject* operator_data(const replay::RecordedOperator& op, const trace::Recording& recording) {
  return Py_BuildValue("NNNNL", str(op.name), place_data(user_place(recording.sites[op.site])),
                       PyBool_FromLong(op.differentiated ? 1 : 0),
                       PyBool_FromLong(op.derivable ? 1 : 0), static_cast<long long>(op.work));
}

PyObject* reason_data(const trace::ReasonInfo& row) {
  return Py_BuildValue("NNNN", str(row.name), str(row.what), str(row.advice),
                       PyBool_FromLong(trace::is_error(row.reason) ? 1 : 0));
}

PyObject* note_data(const trace::Note& note, const trace::Recording& recording) {
  return Py_BuildValue("NNN", reason_data(info(note.reason)), str(note.culprit),
                       place_data(place_of(&recording.sites[note.site])));
}

std::vector<std::string> guard_lines(const trace::Recording& recording) {
  std::vector<std::string> lines = guards::describe(recording.guards());
  for (const trace::Barrier& barrier : recording.barriers) {
    if (barrier.epoch == 0) continue;
    const trace::Site& site = recording.sites[barrier.site];
    const std::string after =
        site.code != nullptr ? "after line " + std::to_string(site.line()) + ": " : "";
    for (const std::string& line : guards::describe(recording.epochs[barrier.epoch].guards)) {
      lines.push_back(after + line);
    }
  }
  return lines;
}

template <class Data>
void announce(const char* kind, PyObject* target, Data data) {
  if (process.listener == nullptr) return;
  const cpython::SavedError pending;
  const Ref listener = Ref::borrow(process.listener);
  if (!Ref::steal(PyObject_CallFunction(listener.get(), "sON", kind, target, data().release()))) {
    PyErr_WriteUnraisable(listener.get());
  }
}

}  // namespace

Ref trace_data(const Entry& entry) {
  const cpython::PausedCollector no_finalisers;  // one could call the callable, and drop the entry
  const replay::Trace& trace = *entry.trace;
  std::vector<trace::Note> notes = trace.recording().notes;
  if (const std::optional<replay::Obstacle>& obstacle = trace.unfused_backward())
    notes.push_back({trace::Reason::UnfusedBackward, obstacle->what, obstacle->site});
  const auto note = [&](const trace::Note& each) { return note_data(each, trace.recording()); };
  const auto op = [&](const auto& each) { return operator_data(each, trace.recording()); };
  std::vector<runtime::KernelText> kernels;
  std::vector<runtime::KernelText> boxed;
  for (runtime::KernelText& each : trace.kernels())
    (each.is_boxed ? boxed : kernels).push_back(std::move(each));
  const auto kernel = [&](const auto& each) { return kernel_data(each, trace.recording()); };
  return Ref::steal(Py_BuildValue(
      "{sN sN sN sN sN sN sN sN sN sK sK}", "differentiates",
      PyBool_FromLong(trace.recording().differentiates ? 1 : 0), "notes", list(notes, note),
      "cause", str(entry.cause), "place", place_data(entry.place), "guards",
      list(guard_lines(trace.recording()), str), "operators", list(trace.operators(), op),
      "kernels", list(kernels, kernel), "boxed", list(boxed, kernel), "ir", str(trace.describe()),
      "replays", entry.replays, "exits", entry.exits));
}

Ref fallback_data(const Journal::Line& line) {
  const cpython::PausedCollector no_finalisers;
  return Ref::steal(Py_BuildValue("{sN sN sN sK}", "reason", reason_data(info(line.cause.reason)),
                                  "culprit", str(line.cause.culprit), "place",
                                  place_data(line.cause.place), "calls", line.calls));
}

Ref counts_data(const Counts& counts) {
  return Ref::steal(Py_BuildValue("KKKKK", counts.replays, counts.recordings, counts.fallbacks,
                                  counts.side_exits, counts.cpp_exceptions));
}

Ref cache_data(const Cache& cache) {
  const cpython::PausedCollector no_finalisers;
  std::vector<const Entry*> traces = cache.entries();
  std::erase_if(traces, [](const Entry* entry) { return !entry->trace; });
  const auto trace = [](const Entry* entry) { return trace_data(*entry).release(); };
  const auto fallback = [](const Journal::Line& line) { return fallback_data(line).release(); };
  const auto callee = [](const Callees::Callee& each) {
    return Py_BuildValue("ONN", each.code.get(), counts_data(each.cache->counts()).release(),
                         cache_data(*each.cache).release());
  };
  PyObject* callees =
      cache.callees() != nullptr ? list(cache.callees()->all(), callee) : PyList_New(0);
  return Ref::steal(
      Py_BuildValue("NNN", list(traces, trace), list(cache.journal().lines(), fallback), callees));
}

Ref reasons_data() { return Ref::steal(list(trace::kReasons, reason_data)); }

void announce_trace(PyObject* target, const Entry& entry) {
  announce("trace", target, [&] { return trace_data(entry); });
}

void announce_fallback(PyObject* target, const Journal::Line& line) {
  announce("fallback", target, [&] { return fallback_data(line); });
}

}  // namespace slipstream::entry
