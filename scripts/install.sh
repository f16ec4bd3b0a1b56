#!/usr/bin/env bash
# Installs InferQueue into .venv: with CUDA where a GPU works, and for the CPU otherwise.
set -euo pipefail
cd "$(dirname "$0")/.."

step() { printf '\n==> %s\n' "$*"; }
fail() { printf 'Error: %s\n' "$*" >&2; exit 1; }
pip_install() { .venv/bin/python -m pip install --constraint constraints.txt "$@"; }

python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "InferQueue needs Python 3.11 or newer. Name one: make run PYTHON=python3.12"
command -v c++ >/dev/null ||
    fail "llama.cpp needs a C++ compiler. On Debian or Ubuntu: apt-get install build-essential"

step "1/5 Making .venv"
[ -x .venv/bin/pip ] || "$python" -m venv .venv ||
    fail "Python cannot make a virtual environment. On Debian: apt-get install python3-venv"

# nvcc can be present with no GPU, so it is the driver that decides.
cuda=false
if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
    PATH=$PATH:/usr/local/cuda/bin
    command -v nvcc >/dev/null ||
        fail "There is a GPU, but no nvcc to build llama.cpp for it. Install the CUDA toolkit."
    cuda=true
fi

step "2/5 Installing torch"
torch=$(grep '^torch==' constraints.txt)
if $cuda || [ "$(uname)" != Linux ] || .venv/bin/python -m pip show torch >/dev/null 2>&1; then
    pip_install torch
elif ! pip_install "$torch+cpu" 2>/dev/null; then
    # The default Linux build brings gigabytes of CUDA libraries. uv knows where the CPU one is.
    pip_install uv
    .venv/bin/uv pip install --python .venv/bin/python --torch-backend cpu "$torch" || {
        echo "No CPU-only torch could be reached, so the larger default build is used."
        pip_install torch
    }
fi

step "3/5 Compiling llama.cpp (CUDA: $cuda). The first time, this takes several minutes."
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}
rebuild=()
offloads='import llama_cpp, sys; sys.exit(not llama_cpp.llama_supports_gpu_offload())'
if $cuda && ! .venv/bin/python -c "$offloads" 2>/dev/null; then
    export CMAKE_ARGS="${CMAKE_ARGS:-} -DGGML_CUDA=on"
    rebuild=(--force-reinstall --no-cache-dir) # pip's cache may hold a CPU build
fi
log=.venv/llama-cpp-build.log
pip_install --verbose --no-deps ${rebuild[@]+"${rebuild[@]}"} llama-cpp-python 2>&1 | tee "$log" |
    while read -r first _; do
        if [[ $first =~ ^\[[0-9]+/[0-9]+\]$ ]]; then printf '\r    compiled %s' "$first"; fi
    done || { tail -n 30 "$log" >&2; fail "llama.cpp did not build. The whole log is $log."; }

step "4/5 Installing InferQueue"
pip_install --editable '.[dev]'

step "5/5 Fetching DistilBERT"
.venv/bin/python - <<'PY' || echo "It could not be fetched now. The first start will try again."
from huggingface_hub import snapshot_download

from scheduler.predictors.encoder import NAME

snapshot_download(NAME, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
PY
