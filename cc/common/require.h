// How host code refuses a call. Handlers hand the exception to XLA.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jaxkern {

// The parts make up the message, and are printed only on failure.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (holds) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace jaxkern
