// Division by a number that the host knows, in two instructions where `/` takes twenty.
#pragma once

#include <bit>
#include <cstdint>

#include "common/arithmetic.h"

namespace jaxkern {

class Divisor {
 public:
  struct Division {
    int quotient, remainder;
  };

  explicit Divisor(int value = 1)
      : value_(value),
        shift_(31 + std::bit_width(unsigned(value - 1))),
        multiplier_(ceil_div(uint64_t{1} << shift_, value)) {}

  JK_HOST_DEVICE int value() const { return value_; }

  // Exact for every dividend that is not negative.
  JK_HOST_DEVICE Division divide(int dividend) const {
    const int quotient = uint64_t{unsigned(dividend)} * multiplier_ >> shift_;
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_, shift_;
  uint32_t multiplier_;
};

}  // namespace jaxkern
