#!/usr/bin/env bash
# usage: install.sh VENV
# Installs the official vLLM wheel without what only a GPU needs, the stand-in worker and llm-otel.
# vLLM brings transformers, whose server needs accelerate.
set -euo pipefail
venv=$(realpath "$1") here=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
install() { "$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv" "$@"; }

"$venv/bin/python" -m pip install --quiet uv
# Fetched by pip, so that a CPU build is taken wherever pip has been told of one.
"$venv/bin/python" -m pip download --quiet --no-deps --dest "$work" torch==2.13.0
install --no-deps vllm==0.36.0
sed -n 's/^Requires-Dist: //p' "$venv"/lib/python3*/site-packages/vllm-*.dist-info/METADATA |
  grep -v 'extra ==' |
  grep -viE '^(torch|PyNv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafet|instantt|quack|tokenspeed|humming)' \
    >"$work/requirements.txt"
echo triton >"$work/excludes.txt" # 1 GB, and unused
install --excludes "$work/excludes.txt" --requirement "$work/requirements.txt" "$work"/torch-*.whl \
  accelerate --editable "$here" --editable "$here/../..[test]"
