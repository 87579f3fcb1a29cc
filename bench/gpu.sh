#!/usr/bin/env bash
# The suite, compute-sanitizer and the benchmark on a real GPU, offline, within 8 minutes.
# Usage: bench/gpu.sh [folder for logs]. Needs CuPy, pytest, pytest-xdist and Hypothesis; flashlib is optional.
set -uo pipefail
cd "$(dirname "$0")/.."
logs=${1:-build/gpu}
mkdir -p "$logs"
export IVFKIT_REQUIRE_GPU=1 PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
failed=0

step() {  # name, seconds, command
  local name=$1 limit=$2
  shift 2
  if timeout "$limit" "$@" >"$logs/$name.log" 2>&1; then echo "== $name: ok"; else echo "== $name: FAILED ($?)"; return 1; fi
}

step probe 45 python3 -m ivfkit demo --device cuda --rows 20000 || { cat "$logs/probe.log"; exit 1; }

suite=(tests/test_{properties,primitives,search,inputs,changes,recall,training,kmeans,index_file,devices}.py)
step suite 210 python3 -m pytest -q -n 6 "${suite[@]}" &
jobs=($!)
for tool in memcheck racecheck synccheck; do
  # Without the pool, each array is an allocation of its own, whose bounds the sanitizer knows.
  step "$tool" 210 compute-sanitizer --tool "$tool" --error-exitcode 1 python3 -c \
    "import cupy; cupy.cuda.set_allocator(None); from tests import workout; workout.run('cuda', dims=(3, 37))" &
  jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job" || failed=1; done

step benchmark 210 python3 -m bench gpu --threads "$(nproc)" || failed=1
tail -n 20 "$logs"/{suite,memcheck,racecheck,synccheck,benchmark}.log
exit $failed
