// Reads the buffers of a call on the caches of `batch` sequences.
#pragma once

#include "ffi/call.h"
#include "kv_cache/caches.h"

namespace jaxkern::ffi {

class CacheReader {
 public:
  // The buffer `tokens` has the type of all new tokens and their results.
  CacheReader(const Call& call, int batch, std::string_view tokens)
      : call_(call), batch_(batch), tokens_(tokens) {}

  // The prefix "new_" names the results that overwrite the operands.
  kv_cache::Caches caches(const std::string& prefix = "") const {
    using kv_cache::kTooMany;
    const auto [pages, page_size, key_heads, _] = call_.sizes<4>("key_cache");
    const auto [sequences, width] =
        call_.find("page_table") ? call_.sizes<2>("page_table") : std::array{pages, 1};
    const int* owners = integers_or_null("owners");
    require(owners || sequences == batch_, "each sequence must have a cache or a page table");
    const int64_t rows = int64_t{pages} * page_size;
    require(std::max(rows, int64_t{width} * page_size) < kTooMany,
            "a cache or a sequence must have fewer than 2^30 slots");
    const ElementType type = call_.floats(tokens_, call_.get(tokens_).element_count()).type;
    require(size_of(type) <= 4, tokens_, " must hold numbers of 16 or 32 bits");
    const bool is_fp8 = call_.get("key_cache").element_type() == DataType::F8E4M3FN;

    const auto cache = [&, heads = key_heads](const std::string& name, std::string_view scales) {
      const int head_size = call_.sizes<4>(name)[3];
      const int64_t row_size = int64_t{heads} * head_size;
      require(row_size < kTooMany, "a slot must have fewer than 2^30 elements");
      void* data =
          call_.data(prefix + name, is_fp8 ? DataType::F8E4M3FN : token_type(), rows * row_size);
      require(data == call_.get(name).untyped_data(), prefix, name, " must alias ", name);
      return kv_cache::Cache{data, head_size, shared_floats(scales, heads)};
    };
    const kv_cache::Cache keys = cache("key_cache", "key_scale");
    return {.type = type,
            .is_fp8 = is_fp8,
            .keys = keys,
            .values = call_.find("value_cache") ? cache("value_cache", "value_scale") : keys,
            .pages = pages,
            .page_size = page_size,
            .key_heads = key_heads,
            .page_table = static_cast<const int*>(
                call_.data_or_null("page_table", DataType::S32, int64_t{sequences} * width)),
            .table_width = width,
            .owners = owners};
  }

  void* like_tokens(std::string_view name, int64_t elements) const {
    return call_.data(name, token_type(), elements);
  }

  const int* integers(std::string_view name, int64_t each = 1) const {
    return static_cast<const int*>(call_.data(name, DataType::S32, batch_ * each));
  }

  const int* integers_or_null(std::string_view name, int64_t each = 1) const {
    return call_.find(name) ? integers(name, each) : nullptr;
  }

  // For an operand with `each` numbers for every sequence, or for all of them together.
  int stride_of(std::string_view name, int each) const {
    const auto buffer = call_.find(name);
    return buffer && buffer->element_count() != size_t(each) ? each : 0;
  }

  int64_t elements(int stride, int each) const { return int64_t{stride} * (batch_ - 1) + each; }

  kv_cache::PerSequence shared_floats(std::string_view name, int each) const {
    const int stride = stride_of(name, each);
    const void* data = call_.data_or_null(name, DataType::F32, elements(stride, each));
    return {static_cast<const float*>(data), stride};
  }

 private:
  DataType token_type() const { return call_.get(tokens_).element_type(); }

  const Call& call_;
  int batch_;
  std::string_view tokens_;
};

}  // namespace jaxkern::ffi
