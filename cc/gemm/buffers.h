// Reads the buffers that the GEMMs' custom calls have in common.
//
// A gate's and up's columns are one buffer `x` of twice the width, or two: `x` and `x_up`.
#pragma once

#include "ffi/call.h"
#include "gemm/gemm.h"

namespace jaxkern::ffi {

class GemmBuffers {
 public:
  // Matrices have the type of the `leading` buffer, unless another is given.
  GemmBuffers(const Call& call, const char* leading)
      : GemmBuffers(call, call.floats(leading, call.get(leading).element_count()).type) {}

  GemmBuffers(const Call& call, ElementType type) : call_(call), type_(type) {
    require(!call.has_float64(), "no buffer may be float64");
  }

  ElementType type() const { return type_; }

  // From group_sizes [entries, groups], if the call has them.
  gemm::Groups groups(int all_rows) const {
    gemm::Groups groups = {};
    if (call_.find("group_sizes")) {
      const auto [entries, count] = call_.sizes<2>("group_sizes");
      groups.entries = entries, groups.count = count;
      groups.sizes = integers("group_sizes", checked_size(int64_t{entries} * count));
    }
    require(all_rows % groups.entries == 0, "the entries must have equally many rows");
    groups.rows = all_rows / groups.entries;
    groups.clears_rest = call_.attribute_or("clears_rest", false);
    return groups;
  }

  gemm::Matrices read(const std::string& name, int64_t rows, int columns, bool is_pair = false,
                      std::optional<ElementType> type = {}) const {
    require(columns % 8 == 0, name, " must have a multiple of 8 columns, not ", columns);
    const auto data = [&](const std::string& buffer, int64_t width) {
      const Array array = call_.floats(buffer, rows * width);
      require(array.type == type.value_or(type_), buffer, " has the wrong dtype");
      return static_cast<char*>(array.data);
    };
    if (!is_pair) return {{data(name, columns)}, columns};
    if (call_.find(name + "_up")) {
      return {{data(name, columns), data(name + "_up", columns)}, columns};
    }
    char* first = data(name, 2 * int64_t{columns});
    char* second = first + int64_t{columns} * size_of(type.value_or(type_));
    if (!call_.attribute<bool>("gate_first")) std::swap(first, second);
    return {{first, second}, 2 * columns};
  }

  // [matrices, N] in float32.
  gemm::Matrices bias(const gemm::Groups& groups, int columns, bool is_pair = false) const {
    if (!call_.find("bias")) return {};
    return read("bias", groups.matrices(), columns, is_pair, ElementType::kFloat32);
  }

  const int* integers(const std::string& name, int64_t count) const {
    return static_cast<int*>(call_.data_or_null(name, DataType::S32, count));
  }

  float* floats(const char* name, int64_t count, bool is_optional = true) const {
    if (is_optional && !call_.find(name)) return nullptr;
    return static_cast<float*>(call_.data(name, DataType::F32, count));
  }

  gemm::Launch launch_for(const gemm::Groups& groups) const {
    return {call_.workspace(gemm::workspace_bytes(groups.entries, groups.count)), call_.stream()};
  }

 protected:
  const Call& call_;

 private:
  ElementType type_;
};

}  // namespace jaxkern::ffi
