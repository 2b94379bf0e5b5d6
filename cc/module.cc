// The extension module: hands the handlers to Python, which registers them with XLA.
#include <nanobind/nanobind.h>

#include "attention/attention.h"
#include "ffi/targets.h"

namespace nb = nanobind;
using namespace jaxkern;
using namespace nb::literals;

NB_MODULE(_kernels, module) {
  module.attr("architectures") = JAXKERN_ARCHITECTURES;
  module.attr("cuda_version") = CUDART_VERSION;

  module.def("driver_version", [] {
    int version = 0;
    check(cudaDriverGetVersion(&version), "read the driver's version");
    return version;
  });

  module.def("handlers", [] {
    nb::dict handlers;
    for (const ffi::Target& target : ffi::attention_targets()) {
      handlers[target.name] = nb::capsule(reinterpret_cast<void*>(target.handler));
    }
    return handlers;
  });

  module.def("attention_forward_workspace", &attention::forward_workspace_bytes);
  module.def(
      "attention_backward_workspace",
      [](int64_t batch, int64_t queries, int64_t keys, int64_t heads, int64_t key_heads,
         int64_t head_size, int64_t value_size) {
        return attention::backward_workspace_bytes(attention::checked_sizes(
            batch, queries, keys, heads, key_heads, head_size, value_size));
      },
      "batch"_a, "queries"_a, "keys"_a, "heads"_a, "key_heads"_a, "head_size"_a, "value_size"_a);
}
