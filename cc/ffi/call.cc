#include "ffi/call.h"

#include "common/modules.h"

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

}  // namespace

std::optional<Buffer> Call::find(std::string_view name) const {
  if (const auto position = position_in(attribute<std::string_view>("operands"), name)) {
    require(*position < operands_.size(), "the operand ", name, " is listed but not passed");
    return operands_[*position];
  }
  if (const auto position = position_in(attribute<std::string_view>("results"), name)) {
    require(*position < results_.size(), "the result ", name, " is listed but not passed");
    return results_[*position];
  }
  return std::nullopt;
}

Buffer Call::get(std::string_view name) const {
  const std::optional<Buffer> buffer = find(name);
  require(buffer.has_value(), "the buffer ", name, " is missing");
  return *buffer;
}

void* Call::data(std::string_view name, DataType type, int64_t elements) const {
  const Buffer buffer = get(name);
  require(buffer.element_type() == type && buffer.element_count() == size_t(elements), name,
          " must be ", elements, " elements of type ", type, ", not ", buffer.element_count(),
          " of type ", buffer.element_type());
  require(reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0, name,
          " must start at a multiple of 16 bytes; pass a copy of it");
  return buffer.untyped_data();
}

void* Call::data_or_null(std::string_view name, DataType type, int64_t elements) const {
  return find(name) ? data(name, type, elements) : nullptr;
}

Array Call::floats(std::string_view name, int64_t elements) const {
  static constexpr std::pair<DataType, ElementType> kTypes[] = {
      {DataType::BF16, ElementType::kBfloat16},
      {DataType::F16, ElementType::kFloat16},
      {DataType::F32, ElementType::kFloat32},
      {DataType::F64, ElementType::kFloat64}};
  const DataType actual = get(name).element_type();
  const auto* found = std::ranges::find(kTypes, actual, &std::pair<DataType, ElementType>::first);
  require(found != std::end(kTypes), name, " must be of a floating type of 16 bits or more, not ",
          actual);
  return {data(name, actual, elements), found->second};
}

Array Call::floats_or_none(std::string_view name, int64_t elements) const {
  return find(name) ? floats(name, elements) : Array{};
}

bool Call::has_float64() const {
  const auto is_wide = [](const Buffer& buffer) { return buffer.element_type() == DataType::F64; };
  return std::ranges::any_of(operands_, is_wide) || std::ranges::any_of(results_, is_wide);
}

void* Call::workspace(size_t bytes) const {
  const Buffer buffer = get("workspace");
  require(buffer.size_bytes() >= bytes, "the workspace must have ", bytes, " bytes, not ",
          buffer.size_bytes());
  return buffer.untyped_data();
}

const xla::ffi::Ffi* make_handler(const char* name, void (*run)(const Call&)) {
  using namespace xla::ffi;
  const auto handle = [=](cudaStream_t stream, RemainingArgs args, RemainingRets rets,
                          Dictionary attributes) {
    try {
      std::vector<AnyBuffer> operands, results;
      for (size_t i = 0; i < args.size(); ++i) operands.push_back(*args.get<AnyBuffer>(i));
      for (size_t i = 0; i < rets.size(); ++i) results.push_back(**rets.get<AnyBuffer>(i));
      run(Call(stream, std::move(operands), std::move(results), attributes));
      return Error::Success();
    } catch (const std::exception& error) {
      return Error::Internal(std::string(name) + ": " + error.what());
    }
  };
  return Ffi::Bind()
      .Ctx<PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(handle, {Traits::kCmdBufferCompatible})
      .release();
}

const xla::ffi::Ffi* make_initializer(const char* family) {
  using namespace xla::ffi;
  const auto handle = [=](int32_t device, RemainingArgs, RemainingRets, Dictionary) {
    try {
      load_kernels(device, family);
      return Error::Success();
    } catch (const std::exception& error) {
      return Error::Internal(std::string("jaxkern: ") + error.what());
    }
  };
  return Ffi::Bind<ExecutionStage::kInitialize>()
      .Ctx<DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(handle, {Traits::kCmdBufferCompatible})
      .release();
}

}  // namespace jaxkern::ffi
