// Each family of operations lists its custom calls.
#pragma once

#include <vector>

#include "ffi/call.h"

namespace jaxkern::ffi {

std::vector<Target> attention_targets();
std::vector<Target> chain_targets();
std::vector<Target> fp8_targets();
std::vector<Target> gemm_targets();
std::vector<Target> interleaved_targets();
std::vector<Target> kv_cache_targets();
std::vector<Target> loss_targets();
std::vector<Target> merge_targets();
std::vector<Target> moe_targets();
std::vector<Target> pointwise_targets();
std::vector<Target> prefill_targets();
std::vector<Target> quantization_targets();
std::vector<Target> rope_targets();
std::vector<Target> rowwise_targets();
std::vector<Target> sampling_targets();
std::vector<Target> weight_only_targets();

}  // namespace jaxkern::ffi
