#!/bin/sh
# Usage: refuse_slow_code.sh VERSION BYTES nvcc ...
#
# Runs nvcc, and fails if ptxas spilled more than BYTES of a thread's registers, serialized wgmma or
# ignored setmaxnreg. It reports the last two as information, which no flag turns into an error.
#
# That holds for VERSION 13.0, which the kernels are tuned for. Each other nvcc allocates registers
# in its own way, and there the report is only printed: the code is right, and a user needs a build.

version=$1 allowed=$2
shift 2
log=$("$@" -Xptxas=--warn-on-spills 2>&1)
status=$?
[ -z "$log" ] || printf '%s\n' "$log" >&2
case $version in 13.0.*) ;; *) exit $status ;; esac
spilled=$(printf '%s' "$log" | grep -oE '[0-9]+ bytes spill stores' | sort -n | tail -1 | cut -d' ' -f1)
if [ "${spilled:-0}" -gt "$allowed" ] || printf '%s' "$log" | grep -q 'Potential Performance Loss'; then
  echo "error: this kernel would run slowly; see ptxas's report above" >&2
  exit 1
fi
exit $status
