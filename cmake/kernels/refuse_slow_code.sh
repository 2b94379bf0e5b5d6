#!/bin/sh
# Runs an nvcc command, and fails if ptxas spilled registers, serialized wgmma or ignored setmaxnreg.
# It reports the last two as information, which no flag turns into an error.

log=$("$@" -Xptxas=--warn-on-spills 2>&1)
status=$?
[ -z "$log" ] || printf '%s\n' "$log" >&2
if printf '%s' "$log" | grep -qE 'Registers are spilled|Potential Performance Loss'; then
  echo "error: this kernel would run slowly; see ptxas's report above" >&2
  exit 1
fi
exit $status
