#!/usr/bin/env bash
# Fuzzes the targets one after another, each for an equal share of the time, and fails if any of them finds a fault.
# Usage: run.sh PROGRAM FOLDER SECONDS [TARGET...]
set -euo pipefail
program=$1 folder=$2 seconds=$3
shift 3
[ $# -gt 0 ] || set -- json bundle signature form event
# To libFuzzer, 0 seconds means no limit.
share=$((seconds > $# ? seconds / $# : 1))

# A copy, so that a build during the run does not change what is fuzzed.
mkdir -p "$folder"
cp "$program" "$folder/fuzz"

TIMEFORMAT='cpu: %0U s user, %0S s system, in %0R s'
status=0
for target; do
  here=$folder/$target
  mkdir -p "$here/corpus"
  if { time FUZZ_TARGET=$target FUZZ_CORPUS=$here/corpus "$folder/fuzz" "$here/corpus" -artifact_prefix="$here/" \
    -max_total_time="$share" -max_len=8192 -timeout=60 -rss_limit_mb=1024 -print_final_stats=1; } >"$here/log" 2>&1; then
    echo "$target: no fault in $(sed -n 's/^stat::number_of_executed_units: *//p' "$here/log") inputs; $(tail -n 1 "$here/log")"
  else
    tail -n 60 "$here/log"
    echo "$target: failed; the whole log is in $here/log"
    status=1
  fi
done
exit $status
