#!/usr/bin/env bash
# Installs into a folder the clients that scripts/try_clients.py runs. It needs npm, and runs none
# of the clients' install scripts. A client that cannot be installed is skipped.
set -uo pipefail
mkdir -p "${1:?Name a folder to install into.}" && cd "$1" || exit 1

npm install --prefix . --ignore-scripts --no-audit --no-fund \
    @openai/codex opencode-ai @anthropic-ai/claude-code
for package in litellm open-webui; do
    python3 -m venv "$package" && "$package/bin/pip" install --no-compile "$package"
done
