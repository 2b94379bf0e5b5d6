// The norms on Hopper over rows of one 16-bit type, with one set of weights and no residual. These
// launch nothing for any other call. Rows must be as wide as prefers_wide() asks.
#pragma once

#include <optional>

#include "rowwise/rowwise.h"

namespace jaxkern::rowwise {

// Tells whether it launched.
bool launch_wide_norms(const NormForward& params, Shape shape, cudaStream_t stream);

// Gives the number of rows of sums. `partial_sums` is [scale or bias, row, column].
std::optional<int> launch_wide_norms(const NormBackward& params, void* partial_sums, Shape shape,
                                     cudaStream_t stream);

}  // namespace jaxkern::rowwise
