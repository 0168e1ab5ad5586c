// The loop of a call of several steps. It runs the very libraries that a single step runs, so it rounds alike.
// native.py is its only caller.

#include <torch/csrc/inductor/aoti_runner/model_container_runner_cpu.h>

#include <cstring>

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace {

using Library = torch::inductor::AOTIModelContainerRunnerCpu;
using Places = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;

// As in segments.py. `loads` are the places of its inputs and feeds, whose tables begin at `first_table`.
struct Segment {
  std::unique_ptr<Library> library;
  int64_t first_table;
  Places loads, takes, gives, results, following;
};

struct Loop {
  std::vector<Segment> segments;
  std::string error;
};

// A list comes as its length and then its items.
Places places(const int64_t* list) {
  return {list + 1, list + 1 + list[0]};
}

// Each item is the address of a TensorImpl, or 0 for no tensor.
Tensors tensors(const int64_t* list) {
  Tensors found;
  for (int64_t address : places(list)) {
    auto* impl = reinterpret_cast<c10::TensorImpl*>(address);
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    found.push_back(impl ? at::Tensor(Pointer::reclaim_copy(impl)) : at::Tensor());
  }
  return found;
}

void run(const Segment& segment, Tensors& known, const Tensors& tables, int64_t step) {
  int64_t table = segment.first_table;
  for (int64_t place : segment.loads) {
    known[place] = tables[table++].select(0, step);
  }
  if (segment.library) {
    Tensors taken;
    taken.reserve(segment.takes.size());
    for (int64_t place : segment.takes) {
      taken.push_back(known[place]);
    }
    Tensors given = segment.library->boxed_run(std::move(taken));
    for (size_t at = 0; at < segment.gives.size(); ++at) {
      known[segment.gives[at]] = std::move(given.at(at));
    }
  }
}

void write_row(const at::Tensor& column, int64_t step, const at::Tensor& result) {
  if (result.is_contiguous() && result.dtype() == column.dtype() && result.sizes() == column.sizes().slice(1)) {
    std::memcpy(static_cast<char*>(column.data_ptr()) + step * result.nbytes(), result.data_ptr(), result.nbytes());
  } else {
    column.select(0, step).copy_(result);
  }
}

// Returns the text of an error, or null.
template <typename Work>
const char* attempt(Loop* loop, Work work) {
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    loop->error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    loop->error = error.what();
  }
  return loop->error.c_str();
}

}  // namespace

EXPORT Loop* create() {
  return new Loop;
}

EXPORT void destroy(Loop* loop) {
  delete loop;
}

EXPORT const char* add_segment(
    Loop* loop, const char* path, int64_t first_table, const int64_t* loads, const int64_t* takes,
    const int64_t* gives, const int64_t* results, const int64_t* following) {
  return attempt(loop, [&] {
    auto library = path ? std::make_unique<Library>(path, 1, /*run_single_threaded=*/true) : nullptr;
    loop->segments.push_back(
        {std::move(library), first_table, places(loads), places(takes), places(gives), places(results),
         places(following)});
  });
}

EXPORT const char* take_steps(
    Loop* loop, int64_t count, const int64_t* start, const int64_t* table_list, const int64_t* column_list) {
  return attempt(loop, [&] {
    c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    Tensors known = tensors(start), tables = tensors(table_list), columns = tensors(column_list);
    for (int64_t step = 0; step < count; ++step) {
      const Segment* segment = &loop->segments[0];
      run(*segment, known, tables, step);
      while (!segment->following.empty()) {
        segment = &loop->segments[segment->following[known[segment->results[0]].is_nonzero()]];
        run(*segment, known, tables, step);
      }
      for (size_t at = 0; at < columns.size(); ++at) {
        write_row(columns[at], step, known[segment->results[at]]);
      }
    }
  });
}
