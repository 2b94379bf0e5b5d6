#include "ffi/call.h"

#include <sstream>

namespace jaxkern::ffi {
namespace {

std::optional<size_t> position_in(std::string_view list, std::string_view name) {
  for (size_t position = 0;; ++position) {
    const size_t comma = list.find(',');
    if (list.substr(0, comma) == name) return position;
    if (comma == list.npos) return std::nullopt;
    list.remove_prefix(comma + 1);
  }
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace

std::optional<Buffer> Call::find(std::string_view name) const {
  if (const auto position = position_in(attribute<std::string_view>("operands"), name)) {
    if (*position >= operands_.size()) refuse("the operand ", name, " is listed but not passed");
    return *operands_.get<Buffer>(*position);
  }
  if (const auto position = position_in(attribute<std::string_view>("results"), name)) {
    if (*position >= results_.size()) refuse("the result ", name, " is listed but not passed");
    return **results_.get<Buffer>(*position);
  }
  return std::nullopt;
}

Buffer Call::get(std::string_view name) const {
  const std::optional<Buffer> buffer = find(name);
  if (!buffer) refuse("the buffer ", name, " is missing");
  return *buffer;
}

void* Call::data(std::string_view name, DataType type, int64_t elements) const {
  const Buffer buffer = get(name);
  if (buffer.element_type() != type || buffer.element_count() != size_t(elements)) {
    refuse(name, " must be ", elements, " elements of type ", type, ", not ",
           buffer.element_count(), " of type ", buffer.element_type());
  }
  return buffer.untyped_data();
}

void* Call::data_or_null(std::string_view name, DataType type, int64_t elements) const {
  return find(name) ? data(name, type, elements) : nullptr;
}

void* Call::workspace(size_t bytes) const {
  const Buffer buffer = get("workspace");
  if (buffer.size_bytes() < bytes) {
    refuse("the workspace must have ", bytes, " bytes, not ", buffer.size_bytes());
  }
  return buffer.untyped_data();
}

}  // namespace jaxkern::ffi
