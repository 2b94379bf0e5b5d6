// The calling convention that all handlers share.
//
// The string attributes `operands` and `results` list the names of the buffers that are present,
// in order and separated by commas. So an optional buffer needs no placeholder, and a program
// exported before an option existed still runs.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace jaxkern::ffi {

using Buffer = xla::ffi::AnyBuffer;
using xla::ffi::DataType;

// Looks buffers and attributes up by name. What is missing or of the wrong kind is an exception.
class Call {
 public:
  Call(cudaStream_t stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes)
      : stream_(stream), operands_(operands), results_(results), attributes_(attributes) {}

  cudaStream_t stream() const { return stream_; }

  // An operand or a result: no name is both.
  std::optional<Buffer> find(std::string_view name) const;
  Buffer get(std::string_view name) const;

  // The data of a buffer that must have this type and size, since a kernel will rely on both.
  void* data(std::string_view name, DataType type, int64_t elements) const;
  void* data_or_null(std::string_view name, DataType type, int64_t elements) const;

  // Scratch memory of at least `bytes`.
  void* workspace(size_t bytes) const;

  template <class Value>
  Value attribute(std::string_view name) const {
    const auto value = attributes_.get<Value>(name);
    if (!value.has_value()) {
      throw std::invalid_argument("attribute " + std::string(name) + ": " +
                                  value.error().message());
    }
    return *value;
  }

 private:
  cudaStream_t stream_;
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  xla::ffi::Dictionary attributes_;
};

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
};

// Makes the handler of `Operation`, which has a `kName` and a static `run(const Call&)`.
// An exception becomes an error with that name in it, which JAX raises in Python.
template <class Operation>
Target make_target() {
  using namespace xla::ffi;
  const auto handle = [](XLA_FFI_CallFrame* frame) {
    static const auto* const handler =
        Ffi::Bind()
            .Ctx<PlatformStream<cudaStream_t>>()
            .RemainingArgs()
            .RemainingRets()
            .Attrs()
            .To(
                [](cudaStream_t stream, RemainingArgs operands, RemainingRets results,
                   Dictionary attributes) {
                  try {
                    Operation::run(Call(stream, operands, results, attributes));
                    return Error::Success();
                  } catch (const std::exception& error) {
                    return Error::Internal(std::string(Operation::kName) + ": " + error.what());
                  }
                },
                {Traits::kCmdBufferCompatible})
            .release();
    return handler->Call(frame);
  };
  return {Operation::kName, handle};
}

}  // namespace jaxkern::ffi
