#include "common/modules.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <list>
#include <vector>

#include "common/driver.h"

namespace jaxkern {
namespace {

struct Module {
  const void* anchor;
  std::string_view family;
  bool needs_hopper;
  // A bit for each device. A lock would make one device's load wait for another's kernels.
  std::atomic<uint64_t> loaded_on = 0;
};

std::list<Module>& modules() {
  static std::list<Module> all;
  return all;
}

void check(CUresult status, const char* action) { jaxkern::check(cudaError_t(status), action); }

void load(const Module& module) {
  cudaFunction_t anchor;
  jaxkern::check(cudaGetFuncBySymbol(&anchor, module.anchor), "load a module");

  CUmodule handle;
  unsigned count;
  check(JK_DRIVER(cuFuncGetModule)(&handle, anchor), "find a module");
  check(JK_DRIVER(cuModuleGetFunctionCount)(&count, handle), "count a module's kernels");
  std::vector<CUfunction> kernels(count);
  check(JK_DRIVER(cuModuleEnumerateFunctions)(kernels.data(), count, handle), "list kernels");
  for (CUfunction kernel : kernels) check(JK_DRIVER(cuFuncLoad)(kernel), "load a kernel");
}

// sm_87 is the one Ampere GPU that does not run sm_80's.
bool has_machine_code(int capability) {
  return capability == 80 || capability == 86 || capability == 89 || capability == 90;
}

}  // namespace

bool register_module(const void* anchor, std::string_view family, bool needs_hopper) {
  modules().emplace_back(anchor, family, needs_hopper);
  return true;
}

void load_kernels(int device, std::string_view family) {
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  const int capability = compute_capability(device);
  const auto is_due = [=](const Module& module) {
    return !(module.loaded_on & bit) && (capability == 90 || !module.needs_hopper) &&
           (has_machine_code(capability) || module.family == family || module.family == "common");
  };
  if (std::ranges::none_of(modules(), is_due)) return;

  // On a thread of its own, so that the caller's current device stays.
  std::async(std::launch::async, [=] {
    jaxkern::check(cudaSetDevice(device), "select the device");
    for (Module& module : modules()) {
      if (!is_due(module)) continue;
      load(module);
      module.loaded_on |= bit;
    }
  }).get();
}

}  // namespace jaxkern
