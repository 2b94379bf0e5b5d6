// Loads kernels ahead of their first launch.
//
// CUDA loads a source file's module, and each kernel in it, when it is first used, and waits for
// all running kernels to do so. One of those may be a collective that waits for this launch.
#pragma once

#include <string_view>

namespace jaxkern {

// For module_anchor.cuh. `anchor` is any kernel of the module, and `family` its folder in cc/.
bool register_module(const void* anchor, std::string_view family, bool needs_hopper);

// Loads every kernel if the wheel has machine code for the device. Elsewhere the driver compiles
// what it loads, which for all would take minutes, so only `family` and common/ are loaded.
void load_kernels(int device, std::string_view family = {});

}  // namespace jaxkern
