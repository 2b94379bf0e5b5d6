#pragma once

namespace jaxkern {

// A softmax's denominator is sum * exp(maximum).
struct alignas(8) Denominator {
  float maximum, sum;
};

}  // namespace jaxkern
