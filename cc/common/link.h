// A kernel's place in a chain: steps of one custom call that overlap, by programmatic dependent
// launch. link.cuh says what the kernel must do for that. One that ignores its link runs in turn.
#pragma once

namespace jaxkern {

struct Link {
  bool is_chained = false;
  // All but a chain's first step, since what XLA ran before it may have written any operand.
  bool starts_early = false;

  // Of the step that this thread is launching.
  static Link& current() {
    thread_local Link link;
    return link;
  }
};

}  // namespace jaxkern
