// The norms' usual calls: rows of one 16-bit type, with no bias before the norm. These launch
// nothing for any other call, which the row engine then takes.
#pragma once

#include <optional>

#include "rowwise/rowwise.h"

namespace jaxkern::rowwise {

// Tells whether it launched.
bool launch_resident_norms(const NormForward& params, Shape shape, cudaStream_t stream);

// Gives the number of blocks in a group. `partial_sums` is [scale or bias, group, block, column].
std::optional<int> launch_resident_norms(const NormBackward& params, void* partial_sums,
                                         Shape shape, cudaStream_t stream);

}  // namespace jaxkern::rowwise
