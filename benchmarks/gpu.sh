#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark with the python3 on PATH, which must have PyTorch.
#
#   benchmarks/gpu.sh [WHEEL_DIRECTORY [COMMAND ...]]
#
# On a host without network access, WHEEL_DIRECTORY has the dependencies that the host lacks,
# hatchling included. COMMAND replaces the tests and the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
if (($#)); then
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  export PYTHONPATH=$site PATH=$site/bin:$PATH
  install=(python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$site")
  "${install[@]}" "$1"/*.whl
  mv "$site/bin" "$site/wheel-bin"
  "${install[@]}" --no-build-isolation --ignore-requires-python .
  mv "$site"/wheel-bin/* "$site/bin"
  shift
fi
if (($#)); then
  "$@"
else
  python3 -m pytest -m gpu --numprocesses 8 tests/{learning/test_gpu,integration/test_training}.py \
    tests/{learning,integration}/test_shared_predictor.py
  python3 -m benchmarks --parts gpu
fi
