// The calling convention that all handlers share.
//
// The string attributes `operands` and `results` list the names of the buffers that are present,
// in order and separated by commas. So an optional buffer needs no placeholder, and a program
// exported before an option existed still runs.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/element.h"
#include "common/require.h"
#include "xla/ffi/api/ffi.h"

namespace jaxkern::ffi {

using Buffer = xla::ffi::AnyBuffer;
using xla::ffi::DataType;
using Axes = std::span<const int64_t>;

inline Axes axes_of(const Buffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().size()};
}

inline int64_t product(Axes axes) {
  return std::accumulate(axes.begin(), axes.end(), int64_t{1}, std::multiplies());
}

// Kernels count with int, and may add two sizes.
inline int checked_size(int64_t size) {
  require(size >= 1 && size < 1 << 30, "an axis must have 1 to 2^30 - 1 entries, not ", size);
  return size;
}

// Looks buffers and attributes up by name. What is missing or of the wrong kind is an exception.
class Call {
 public:
  Call(cudaStream_t stream, std::vector<Buffer> operands, std::vector<Buffer> results,
       xla::ffi::Dictionary attributes)
      : stream_(stream),
        operands_(std::move(operands)),
        results_(std::move(results)),
        attributes_(attributes) {}

  cudaStream_t stream() const { return stream_; }
  const std::vector<Buffer>& operands() const { return operands_; }
  const std::vector<Buffer>& results() const { return results_; }

  // An operand or a result: no name is both.
  std::optional<Buffer> find(std::string_view name) const;
  Buffer get(std::string_view name) const;

  // Of a buffer that must have this many axes, none of them empty.
  template <size_t kRank>
  std::array<int, kRank> sizes(std::string_view name) const {
    const Axes axes = axes_of(get(name));
    require(axes.size() == kRank, name, " must have ", kRank, " axes, not ", axes.size());
    std::array<int, kRank> sizes;
    std::ranges::transform(axes, sizes.begin(), checked_size);
    return sizes;
  }

  // The data of a buffer that must have this type and size, since a kernel will rely on both.
  void* data(std::string_view name, DataType type, int64_t elements) const;
  void* data_or_null(std::string_view name, DataType type, int64_t elements) const;

  // A buffer of any floating type that must have this size.
  Array floats(std::string_view name, int64_t elements) const;
  Array floats_or_none(std::string_view name, int64_t elements) const;

  bool has_float64() const;

  // Scratch memory of at least `bytes`.
  void* workspace(size_t bytes) const;

  template <class Value>
  Value attribute(std::string_view name) const {
    const auto value = attributes_.get<Value>(name);
    require(value.has_value(), "the attribute ", name, " is missing or of another type");
    return *value;
  }

  template <class Value>
  Value attribute_or(std::string_view name, Value absent) const {
    return attributes_.contains(name) ? attribute<Value>(name) : absent;
  }

 private:
  cudaStream_t stream_;
  std::vector<Buffer> operands_, results_;
  xla::ffi::Dictionary attributes_;
};

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
  void (*run)(const Call&);
};

// Binds `run` to XLA. An exception becomes an error with the name in it, which JAX raises.
const xla::ffi::Ffi* make_handler(const char* name, void (*run)(const Call&));

// For the stage that XLA runs on each device before it launches any of a program's kernels.
const xla::ffi::Ffi* make_initializer(const char* family);

template <size_t kSize>
struct Name {
  char text[kSize];

  constexpr Name(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
};

// XLA takes a bare function pointer, so each target needs a function of its own.
template <Name kName, void (*kRun)(const Call&)>
Target target() {
  return {kName.text,
          [](XLA_FFI_CallFrame* frame) {
            static const xla::ffi::Ffi* const handler = make_handler(kName.text, kRun);
            return handler->Call(frame);
          },
          kRun};
}

template <Name kFamily>
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  static const xla::ffi::Ffi* const handler = make_initializer(kFamily.text);
  return handler->Call(frame);
}

}  // namespace jaxkern::ffi
