// Tasks on a pool of one thread, with operators that look at their thread's state or change it.
#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/events.h"
#include "runtime/fork/tasks.h"
#include "testing.h"
#include "tracer.h"

namespace torch::distributed::autograd {
class TORCH_API DistAutogradContainer {
 public:
  [[gnu::weak]] static std::int64_t currentContextId();
  [[gnu::weak]] static void forceCurrentContextId(std::int64_t id);
};
}  // namespace torch::distributed::autograd

namespace slipstream {
namespace {

using Contexts = torch::distributed::autograd::DistAutogradContainer;
using ir::Mark;

constexpr c10::DispatchKey kAutocast = c10::DispatchKey::AutocastCPU;

std::vector<std::function<void()>> actions;

TORCH_LIBRARY(tasks_test, library) {
  library.def("act", [](std::int64_t index) { actions[index](); });
}

// Writes a program in order: each action is a node.
class Script {
 public:
  Script() {
    [[maybe_unused]] static const bool sized = (at::set_num_interop_threads(1), true);
    actions.clear();
  }

  void act(std::function<void()> action) {
    graph_.nodes.push_back(
        {.op = ops::Operator(c10::Dispatcher::singleton().findSchemaOrThrow("tasks_test::act", "")),
         .inputs = {graph_.add_constant(std::ssize(actions))}});
    actions.push_back(std::move(action));
  }

  ir::SpanId fork(const std::function<void()>& body) {
    const auto span = static_cast<ir::SpanId>(spans_.size());
    spans_.push_back({ir::Span::Kind::Task, "task"});
    marks_.push_back({Mark::Kind::Begin, span, graph_.nodes.size()});
    body();
    marks_.push_back({Mark::Kind::End, span, graph_.nodes.size()});
    return span;
  }

  void wait(ir::SpanId span) { marks_.push_back({Mark::Kind::Wait, span, graph_.nodes.size()}); }

  // A profiled caller leaves every task to the pool.
  [[nodiscard]] bool run(bool profiled) const {
    struct IdleHost final : runtime::Host {
      void release_interpreter() override {}
    } host;
    std::vector<runtime::Event> events(spans_.size());
    host.profiled = profiled;
    host.events = events;
    const ir::Outline outline{std::make_shared<std::vector<ir::Span>>(spans_), marks_};
    return compile::plan_tasks(
               graph_, outline,
               [](ir::Graph part) { return compile::plan_stretch(std::move(part)); })
        ->run(nullptr, nullptr, host);
  }

 private:
  ir::Graph graph_;
  std::vector<ir::Span> spans_;
  std::vector<Mark> marks_;
};

// Grad mode is left out, since each node sets its own.
std::string settings() {
  return testing::join("autocast ", !c10::impl::tls_is_dispatch_key_excluded(kAutocast),
                       ", inference ", c10::AutogradState::get_tls_state().get_inference_mode(),
                       ", profiler ", runtime::is_profiling(), ", context ",
                       &Contexts::currentContextId != nullptr ? Contexts::currentContextId() : 0);
}

void change_settings(bool on, std::int64_t context) {
  c10::impl::tls_set_dispatch_key_excluded(kAutocast, !on);
  c10::AutogradState::get_tls_state().set_inference_mode(on);
  at::clearThreadLocalCallbacks();
  if (on) {
    at::addThreadLocalCallback(at::RecordFunctionCallback(
        [](const at::RecordFunction&) { return std::unique_ptr<at::ObserverContext>(); }));
  }
  if (&Contexts::currentContextId != nullptr) Contexts::forceCurrentContextId(context);
}

TEST(a_suspended_task_continues_with_its_own_thread_state) {
  std::string before_fork;
  std::string in_task;
  std::string changed;
  std::string after_wait;
  std::vector<std::thread::id> threads;
  const auto look = [&](std::string& seen) {
    seen = settings();
    threads.push_back(std::this_thread::get_id());
  };
  Script script;
  script.wait(script.fork([&] {
    script.act([] { change_settings(true, 7); });
    script.act([&] { look(before_fork); });
    script.wait(script.fork([&] {
      script.act([&] { look(in_task); });
      script.act([] { change_settings(false, 8); });
      script.act([&] { look(changed); });
    }));
    script.act([&] { look(after_wait); });
  }));
  const std::string callers = settings();
  EXPECT(script.run(true));
  // One thread ran both tasks, so the waiter had given it up.
  EXPECT(threads == std::vector(4, threads[0]) && threads[0] != std::this_thread::get_id());
  EXPECT(before_fork.starts_with("autocast 1, inference 1, profiler 1"));
  EXPECT(changed.starts_with("autocast 0, inference 0, profiler 0"));
  EXPECT_EQ(in_task, before_fork);
  EXPECT_EQ(after_wait, before_fork);
  EXPECT_EQ(settings(), callers);
}

TEST(a_task_runs_beside_its_parent) {
  std::promise<void> parent_is_running;
  std::promise<void> task_is_running;
  Script script;
  script.fork([&] {
    script.act([&] {
      task_is_running.set_value();
      parent_is_running.get_future().wait();
    });
  });
  script.act([&] {
    parent_is_running.set_value();
    task_is_running.get_future().wait();
  });
  EXPECT(script.run(false));
}

TEST(the_pools_only_thread_can_be_the_caller) {
  std::string after_wait;
  Script script;
  script.wait(script.fork([&] { script.act([] { change_settings(true, 7); }); }));
  script.act([&] { after_wait = settings(); });
  for (const bool profiled : {false, true}) {
    const auto done = std::make_shared<std::promise<bool>>();
    at::launch([&script, profiled, done] { done->set_value(script.run(profiled)); });
    EXPECT(done->get_future().get());
    EXPECT_EQ(after_wait, settings());
  }
}

TEST(a_failing_task_fails_the_stretch_and_its_waiter_does_not_run) {
  bool ran = false;
  Script script;
  script.fork([&] {
    script.wait(script.fork([&] { script.act([] { TORCH_CHECK(false, "failed"); }); }));
    script.act([&] { ran = true; });
  });
  EXPECT(!script.run(true));
  EXPECT(!ran);
}

}  // namespace
}  // namespace slipstream
