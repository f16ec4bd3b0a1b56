"""Picks the environment variables that a service needs, and tells the secret ones from the rest.

A service starts with almost none of the shell's variables, so without these it would look for
models elsewhere, or use other GPUs.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from iq_console.cli.systemd.command_line import absolute

# These choose the models' folders, the GPUs, the libraries, the cluster, the database, the
# upstreams' key and proxies.
_NEEDED = re.compile(
    r"OLLAMA_MODELS|INFERQUEUE_(DB|UPSTREAM_KEY)|PYTHONPATH|LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)"
    r"|(REQUESTS|CURL)_CA_BUNDLE|(?i:(https?|all|no)_proxy)"
    r"|PG(HOST|HOSTADDR|PORT|DATABASE|USER|PASSWORD|PASSFILE|SERVICE|SERVICEFILE|SSL\w+)"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)"
    r"|(HF|HUGGING_?FACE|HIP|ROCR|HSA|VK|GGML|LLAMA_ATTN|OMP|RAY)_\w+",
    re.ASCII,
)
_IS_PATH = re.compile(
    r"OLLAMA_MODELS|SSL_CERT_DIR|RAY_TLS_\w+|(HF|XDG_CACHE)_HOME|.*(HUB_CACHE|PATH|FILE|_BUNDLE)"
)
_IS_SECRET = re.compile(r"INFERQUEUE_DB|.*(TOKEN|PASSWORD|SECRET|KEY).*")


def service_environment(shell: Mapping[str, str], is_same_user: bool) -> dict[str, str]:
    """Returns those of a shell's variables that the server reads, with relative paths resolved."""
    variables = {}
    for name, value in sorted(shell.items()):
        # Another user could not write in this user's cache.
        if _NEEDED.fullmatch(name) or (is_same_user and name == "XDG_CACHE_HOME"):
            if _IS_PATH.fullmatch(name):
                paths = filter(None, value.split(os.pathsep))
                value = os.pathsep.join(str(absolute(Path(path))) for path in paths)
            variables[name] = value
    return variables


def is_secret(name: str, value: str) -> bool:
    """Returns whether a variable may hold a credential, by its name or as a URL's user does."""
    return bool(_IS_SECRET.fullmatch(name)) or "@" in value
