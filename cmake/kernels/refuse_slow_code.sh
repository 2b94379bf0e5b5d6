#!/bin/sh
# Usage: refuse_slow_code.sh BYTES nvcc ...
#
# Runs nvcc, and fails if ptxas spilled more than BYTES of a thread's registers, serialized wgmma or
# ignored setmaxnreg. It reports the last two as information, which no flag turns into an error.

allowed=$1
shift
log=$("$@" -Xptxas=--warn-on-spills 2>&1)
status=$?
[ -z "$log" ] || printf '%s\n' "$log" >&2
spilled=$(printf '%s' "$log" | grep -oE '[0-9]+ bytes spill stores' | sort -n | tail -1 | cut -d' ' -f1)
if [ "${spilled:-0}" -gt "$allowed" ] || printf '%s' "$log" | grep -q 'Potential Performance Loss'; then
  echo "error: this kernel would run slowly; see ptxas's report above" >&2
  exit 1
fi
exit $status
