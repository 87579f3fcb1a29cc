#!/usr/bin/env bash
# The suite, compute-sanitizer and the benchmark on a real GPU, offline. Each stage ends within 9 minutes.
#
#   bench/gpu.sh prepare                  With a network: put flashlib's wheel and real rows in build/carry.
#   bench/gpu.sh check [folder for logs]  The tests and the sanitizers.
#   bench/gpu.sh time [folder for logs]   The benchmark.
#
# Needs CuPy, pytest, pytest-xdist, Hypothesis and pandas. flashlib needs PyTorch and Triton.
set -uo pipefail
cd "$(dirname "$0")/.."
stage=${1:-} logs=${2:-build/gpu} carry=build/carry
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD:$PWD/build/peer${PYTHONPATH:+:$PYTHONPATH}"

step() {  # name, seconds, command. SIGINT lets pytest print the tracebacks that it has.
  local name=$1 limit=$2
  shift 2
  timeout --signal INT --kill-after 10 "$limit" "$@" >"$logs/$name.log" 2>&1
  local status=$?
  echo "== $name: $([ $status = 0 ] && echo ok || echo "FAILED ($status)")"
  return $status
}

check() {
  export IVFKIT_REQUIRE_GPU=1
  [ -d $carry/siftsmall ] && export IVFKIT_SIFTSMALL=$carry/siftsmall
  [ -n "${IVFKIT_SIFTSMALL:-}" ] || echo "== TEXMEX's neighbours: SKIPPED (set IVFKIT_SIFTSMALL for this or for prepare)"
  step probe 90 python3 -m ivfkit demo --device cuda --rows 20000 || { cat "$logs/probe.log"; return 1; }
  # The files left out need Faiss, Dask, Polars or NVRTC's own wheel.
  local others=(--ignore=tests/test_{cli,distributed,other_libraries,read_vectors,tables,nvrtc}.py) jobs=() failed=0
  step cuda 300 python3 -m pytest -q --tb short --durations 10 -m cuda -n 8 "${others[@]}" &
  jobs+=($!)
  # CuPy provokes API errors on purpose. Without its pool, the sanitizer knows each array's bounds.
  local workout="import cupy; cupy.cuda.set_allocator(None); from tests import workout; workout.run('cuda'); workout.signs('cuda')"
  for tool in memcheck racecheck synccheck; do
    step "$tool" 300 compute-sanitizer --tool "$tool" --report-api-errors no --error-exitcode 1 python3 -c "$workout" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || failed=1; done
  IVFKIT_CUDA_ARCH=75 step sm_75 100 python3 -c "$workout" || failed=1
  tail -n 15 "$logs"/{cuda,memcheck,racecheck,synccheck,sm_75}.log
  return $failed
}

case $stage in
  prepare)
    mkdir -p $carry
    [ -z "${IVFKIT_SIFTSMALL:-}" ] || install -D -m 644 -t $carry/siftsmall "$IVFKIT_SIFTSMALL"/siftsmall_*vecs
    python3 -m pip download --quiet --no-deps --dest $carry "flashlib==0.4.*" &&
      python3 -c "from bench import datasets; datasets.pack_real_rows()"
    ;;
  check)
    mkdir -p "$logs"
    check
    ;;
  time)
    mkdir -p "$logs"
    for wheel in "$carry"/*.whl; do [ -f "$wheel" ] && python3 -m zipfile -e "$wheel" build/peer; done
    step benchmark 520 python3 -m bench gpu --threads "$(nproc)"
    status=$?
    grep '^|' "$logs/benchmark.log"
    exit $status
    ;;
  *)
    sed -n '2,8s/^# \?//p' "$0"
    exit 2
    ;;
esac
