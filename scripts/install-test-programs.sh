#!/usr/bin/env bash
# Installs the programs that the tests run, if they are missing. PostgreSQL and Chromium come from
# the system's packages. Ollama, Prometheus, nginx and llama-server come from conda-forge, into .tools.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || command -v initdb >/dev/null ||
    missing+=(postgresql)
command -v chromium >/dev/null || missing+=(chromium)

if [ ${#missing[@]} -gt 0 ]; then
    if ! command -v apt-get >/dev/null; then
        echo "Error: the tests need ${missing[*]}. Install them, with initdb and chromium on PATH." >&2
        exit 1
    fi
    echo "==> Installing ${missing[*]} for the tests"
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes "${missing[@]}"
fi

.venv/bin/python -c 'from scripts.install.conda_forge import fetch
fetch("test-programs", ["ollama ==0.24.0 cpu*", "prometheus", "nginx"])
fetch("llama-server", ["llama.cpp ==9222 cpu*"])'
