#!/usr/bin/env bash
# The tests start a throwaway PostgreSQL. This installs the server's programs if they are missing.
set -euo pipefail

if compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || command -v initdb >/dev/null; then
    exit 0
fi
if ! command -v apt-get >/dev/null; then
    echo "Error: the tests need PostgreSQL's initdb on PATH. Install the PostgreSQL server." >&2
    exit 1
fi
echo "==> Installing PostgreSQL for the tests"
as_root=$([ "$(id -u)" = 0 ] || echo sudo)
$as_root apt-get update
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes postgresql
