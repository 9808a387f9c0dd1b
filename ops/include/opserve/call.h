// What a compiled op's execute step is given.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <vector>

#include "opserve/simd.h"
#include "opserve/tensor.h"

namespace opserve {

struct Call {
  const OrtKernelContext* context = nullptr;
  std::vector<Input> inputs;
  std::vector<Output> outputs;  // of the shapes that the setup step gave, and uninitialised

  // Calls `body(begin, end)` on ranges that cover [0, count), compiled for the processor's vector
  // instructions. `cost` is about how many elements one item touches; enough work is spread over the
  // session's threads.
  template <class Body>
  void parallel_for(int64_t count, int64_t cost, const Body& body) const {
    const int64_t step = std::max<int64_t>(1, kTaskCost / std::max<int64_t>(1, cost));
    const int64_t tasks = (count + step - 1) / step;
    const auto run = [&](int64_t begin, int64_t end) { with_simd([&] { body(begin, end); }); };
    if (tasks <= 1) return run(0, count);
    run_tasks(tasks, [&](int64_t task) { run(task * step, std::min(count, (task + 1) * step)); });
  }

 private:
  // Waking a sleeping thread takes about as long as a pass over this many elements.
  static constexpr int64_t kTaskCost = 1 << 17;

  // An exception must not unwind through the runtime's pool, so the first one is carried out of it.
  template <class Task>
  void run_tasks(int64_t count, const Task& task) const {
    std::atomic_flag failed;
    std::exception_ptr failure;
    auto guarded = [&](size_t index) noexcept {
      try {
        task(static_cast<int64_t>(index));
      } catch (...) {
        if (!failed.test_and_set()) failure = std::current_exception();
      }
    };
    const auto trampoline = [](void* function, size_t index) {
      (*static_cast<decltype(guarded)*>(function))(index);
    };
    check(ort::KernelContext_ParallelFor(context, trampoline, static_cast<size_t>(count), 0, &guarded));
    if (failure) std::rethrow_exception(failure);
  }
};

}  // namespace opserve
