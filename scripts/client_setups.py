"""Sets up and runs each real client for `try_clients`, with its telemetry and updates off."""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.harness.servers import free_port

# A client is asked to read a file that holds PROOF. Once it has, the model answers DONE.
PROOF = "the-file-was-read"
DONE = "All-done."
_TASK = "Read proof.txt."
# Open WebUI can take minutes to start.
_LIMIT_S = 420
_TOOL = {"name": "read", "description": "Reads a file", "parameters": {"type": "object"}}
_TOOLS = [{"type": "function", "function": _TOOL}]


@dataclass(frozen=True)
class ClientSandbox:
    """The folders in which one client runs, and the server that it talks to."""

    installed: Path  # The folder that scripts/install-clients.sh filled.
    home: Path
    work: Path
    url: str
    key: str
    context: int  # The model's context, in tokens.

    def environment(self, **more: str) -> dict[str, str]:
        """Return a bare environment, without any of the user's own settings or credentials."""
        return {"PATH": os.environ["PATH"], "HOME": str(self.home), "DO_NOT_TRACK": "1", **more}

    def program(self, pattern: str) -> Path:
        """Find an installed file by a glob pattern."""
        found = sorted(self.installed.glob(pattern))
        if found:
            return found[0]
        raise RuntimeError(
            f"The client is not installed: there is no {pattern} in {self.installed}."
        )

    def run(self, *command: object, **environment: str) -> str:
        """Run a command in the work folder, and return all its output. Raise if it fails."""
        ran = subprocess.run(
            list(map(str, command)),
            cwd=self.work,
            env=self.environment(**environment),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_LIMIT_S,
            check=False,
        )
        if ran.returncode:
            raise RuntimeError(
                f"The client ended with status {ran.returncode}:\n{ran.stdout[-3000:]}"
            )
        return ran.stdout

    def npm_version(self, package: str) -> str:
        path = self.program(f"node_modules/{package}/package.json")
        return str(json.loads(path.read_text())["version"])

    def pip_version(self, package: str) -> str:
        path = self.program(
            f"{package}/lib/*/site-packages/{package.replace('-', '_')}-*.dist-info"
        )
        return path.stem.partition("-")[2]


def _codex(sandbox: ClientSandbox) -> tuple[str, str]:
    home = sandbox.home / ".codex"
    home.mkdir()
    (home / "config.toml").write_text(f"""
model = "local"
model_provider = "inferqueue"
model_context_window = {sandbox.context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
features = {{ plugins = false, apps = false }}

[model_providers.inferqueue]
name = "InferQueue"
base_url = "{sandbox.url}/v1"
env_key = "INFERQUEUE_KEY"
""")
    flags = ("--skip-git-repo-check", "--sandbox", "read-only")
    program = sandbox.program("node_modules/.bin/codex")
    output = sandbox.run(program, "exec", *flags, _TASK, INFERQUEUE_KEY=sandbox.key)
    return sandbox.npm_version("@openai/codex"), output


def _opencode(sandbox: ClientSandbox) -> tuple[str, str]:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{sandbox.url}/v1", "apiKey": sandbox.key},
        "models": {"local": {"limit": {"context": sandbox.context, "output": 4096}}},
    }
    config = {"model": "inferqueue/local", "provider": {"inferqueue": provider}}
    (sandbox.work / "opencode.json").write_text(json.dumps(config | {"share": "disabled"}))
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    quiet = {f"OPENCODE_DISABLE_{name}": "true" for name in off}
    program = sandbox.program("node_modules/opencode-linux-*/bin/opencode")
    output = sandbox.run(program, "run", _TASK, **quiet, npm_config_offline="true")
    return sandbox.npm_version("opencode-ai"), output


def _claude_code(sandbox: ClientSandbox) -> tuple[str, str]:
    off = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
    settings = {"ANTHROPIC_BASE_URL": sandbox.url, "ANTHROPIC_AUTH_TOKEN": sandbox.key}
    program = sandbox.program("node_modules/@anthropic-ai/claude-code-linux-*/claude")
    output = sandbox.run(program, "--print", _TASK, **settings, **dict.fromkeys(off, "1"))
    return sandbox.npm_version("@anthropic-ai/claude-code"), output


# This program makes a tool call through each of three APIs, and then overflows the context.
_LITELLM = """
import json, sys
import litellm

litellm.telemetry = False
url, key, tools, proof, context = sys.argv[1:]
for provider, base in (("openai", url + "/v1"), ("anthropic", url), ("ollama_chat", url)):
    where = {"model": provider + "/local", "api_base": base, "api_key": key, "max_tokens": 64}
    chat = [{"role": "user", "content": provider + ", read the file." * 40}]
    message = litellm.completion(messages=chat, tools=json.loads(tools), **where).choices[0].message
    chat += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": proof}]
    chunks = litellm.completion(messages=chat, tools=json.loads(tools), stream=True, **where)
    print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    try:
        litellm.completion(messages=[{"role": "user", "content": "x" * int(context)}], **where)
    except litellm.ContextWindowExceededError:
        continue
    except litellm.BadRequestError:  # LiteLLM does not classify Ollama's errors.
        assert provider == "ollama_chat"
    else:
        sys.exit("An overflow was answered.")
"""


def _litellm(sandbox: ClientSandbox) -> tuple[str, str]:
    given = (sandbox.url, sandbox.key, json.dumps(_TOOLS), PROOF, sandbox.context)
    local = {
        f"LITELLM_LOCAL_{name}": "True" for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS")
    }
    output = sandbox.run(sandbox.program("litellm/bin/python"), "-c", _LITELLM, *given, **local)
    return sandbox.pip_version("litellm"), output


def _webui_settings(sandbox: ClientSandbox) -> dict[str, str]:
    off = ("ANONYMIZED_TELEMETRY", "ENABLE_VERSION_UPDATE_CHECK", "ENABLE_OTEL")
    on = ("OFFLINE_MODE", "HF_HUB_OFFLINE", "SCARF_NO_ANALYTICS", "BYPASS_MODEL_ACCESS_CONTROL")
    return sandbox.environment(
        **dict.fromkeys(off, "false"),
        **dict.fromkeys((*on, "ENABLE_FORWARD_USER_INFO_HEADERS"), "true"),
        DATA_DIR=str(sandbox.home),
        RAG_EMBEDDING_ENGINE="openai",  # Otherwise it would load a model of its own.
        OPENAI_API_BASE_URL=f"{sandbox.url}/v1",
        OPENAI_API_KEY=sandbox.key,
        OLLAMA_BASE_URL=sandbox.url,
        OLLAMA_API_CONFIGS=json.dumps({"0": {"key": sandbox.key, "prefix_id": "ollama"}}),
        FORWARD_USER_INFO_HEADER_JWT_SECRET="only-for-this-trial-" * 2,
    )


def _webui_loop(web: httpx.Client, token: str, model: str) -> str:
    """Make a tool call through Open WebUI as one person, and return the answer after it."""

    def answer(messages: list[dict[str, Any]]) -> dict[str, Any]:
        body = {"model": model, "messages": messages, "tools": _TOOLS, "stream": False}
        headers = {"authorization": f"Bearer {token}"}
        response = web.post("/api/chat/completions", json=body, headers=headers)
        if response.is_error:
            raise RuntimeError(f"{model}: {response.text}")
        return dict(response.json()["choices"][0]["message"])

    chat = [{"role": "user", "content": _TASK * 40}]
    message = answer(chat)
    [call] = message["tool_calls"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": PROOF}
    return str(answer([*chat, message, result])["content"])


def _open_webui(sandbox: ClientSandbox) -> tuple[str, str]:
    """Have one person chat through Open WebUI's OpenAI connection, and another through Ollama's."""
    port = str(free_port())
    program = sandbox.program("open-webui/bin/open-webui")
    command = [str(program), "serve", "--host", "127.0.0.1", "--port", port]
    with (
        (sandbox.home / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=sandbox.work, env=_webui_settings(sandbox), stdout=log, stderr=log
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as web,
    ):
        try:
            for _ in range(_LIMIT_S):
                with suppress(httpx.TransportError):
                    if process.poll() is not None or web.get("/health").is_success:
                        break
                time.sleep(1)
            person = {"name": "A", "email": "ann@example.com", "password": "for-this-trial"}
            first = web.post("/api/v1/auths/signup", json=person).json()["token"]
            admin = {"authorization": f"Bearer {first}"}
            other = person | {"email": "zoë%b@example.com", "role": "user"}
            second = web.post("/api/v1/auths/add", json=other, headers=admin).json()["token"]
            listed = web.get("/api/models", headers=admin).json()["data"]
            models = {model["owned_by"]: model["id"] for model in listed}
            output = _webui_loop(web, first, models["openai"]) + _webui_loop(
                web, second, models["ollama"]
            )
        except (httpx.HTTPError, KeyError) as error:
            raise RuntimeError(f"{error!r}\n{(sandbox.home / 'log').read_text()[-3000:]}") from None
        finally:
            process.terminate()
    return sandbox.pip_version("open-webui"), output


class Client(NamedTuple):
    """How to run one client, and the tool call with which that client reads a file."""

    run: Callable[[ClientSandbox], tuple[str, str]]  # This returns its version and its output.
    tool: str = "read"
    arguments: dict[str, str] = {}  # "{file}" in a value stands for the file's path.
    loops: int = 1  # How many tool calls the client makes, each followed by its result.


CLIENTS = {
    "codex": Client(_codex, "exec_command", {"cmd": "cat {file}"}),
    "opencode": Client(_opencode, "read", {"filePath": "{file}"}),
    "claude-code": Client(_claude_code, "Read", {"file_path": "{file}"}),
    "litellm": Client(_litellm, loops=3),
    "open-webui": Client(_open_webui, loops=2),
}
