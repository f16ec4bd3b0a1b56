"""Runs real clients against the server, in a network namespace that has loopback alone.

    scripts/install-clients.sh FOLDER && python -m scripts.try_clients FOLDER [CLIENT...]

Small models cannot drive an agent, so a scripted model stands in. It calls the client's tool to
read a file, and gives its last answer only once the file's text has come back. A client passes if
it gets that answer, and if its turn after the call finds the first turn in the prefix cache.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np

from benchmarks.harness.network_namespaces import rerun_isolated
from benchmarks.harness.servers import RunningServer, run_server
from benchmarks.synthetic_models.gguf_writer import byte_vocabulary
from benchmarks.synthetic_models.scripted_model import write_scripted_model
from iq_console.server.api_key_editing import add_key
from scripts.client_setups import CLIENTS, DONE, PROOF, Client, ClientSandbox

# The scripted model has a token for each byte, so an agent's prompt needs a large context.
_CONTEXT = 1 << 17
# The template has Hermes' format, and then a cue that tells the model which answer to give.
_TEMPLATE = """
{%- if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools><|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% set results = messages | selectattr("role", "eq", "tool") | map(attribute="content") | list %}
{%- if "PROOF" in results | join %}<|done|>
{%- elif tools and not results %}<|call|>
{%- else %}<|other|>
{%- endif %}""".replace("PROOF", PROOF)


def write_model(path: Path, tool: str, arguments: dict[str, str]) -> Path:
    """Write a GGUF that follows each cue of the template with a fixed chain of tokens."""
    kinds = gguf.TokenType
    call = f"\n{json.dumps({'name': tool, 'arguments': arguments})}\n"
    chains = (
        ("<|call|>", "<tool_call>", call, "</tool_call>"),
        ("<|done|>", DONE),
        ("<|other|>", "Nothing-was-read."),
    )
    more = [(text, kinds.CONTROL) for text in ("<|im_start|>", *(chain[0] for chain in chains))]
    more += [(text, kinds.USER_DEFINED) for text in ("<tool_call>", "</tool_call>")]
    more += [(text, kinds.NORMAL) for text in (call, DONE, chains[2][1])]
    vocabulary = byte_vocabulary(more)
    ids = {text: id for id, (text, _) in enumerate(vocabulary)}
    following = {ids[a]: ids[b] for chain in chains for a, b in pairwise(chain)}
    return write_scripted_model(path, vocabulary, _TEMPLATE, np.full(_CONTEXT, 2), following)


def _second_turns(server: RunningServer) -> list[tuple[str, int, int]]:
    """Find each turn that answers a tool call.

    Return its tenant, its cached tokens, and the prompt tokens of the turn that made the call.
    """
    records = sorted(server.run().records, key=lambda record: record.arrival.id)
    by_id = {record.arrival.id: record for record in records}
    turns = []
    for record in records:
        earlier = by_id.get(record.arrival.earlier or 0)
        if earlier is None or earlier.end is None or record.end is None:
            continue
        first_tokens = earlier.arrival.prompt_tokens
        answers_call = earlier.end.called and not record.end.called
        if answers_call and record.arrival.prompt_tokens > first_tokens:
            turns.append((record.arrival.tenant, record.cached_tokens, first_tokens))
    return turns


def try_one(name: str, client: Client, installed: Path, folder: Path) -> bool:
    """Run one client against a server of its own, print how it did, and say whether it passed."""
    work = folder / "work"
    work.mkdir()
    proof = work / "proof.txt"
    proof.write_text(f"{PROOF}\n")
    arguments = {key: value.format(file=proof) for key, value in client.arguments.items()}
    model = write_model(folder / "scripted.gguf", client.tool, arguments)
    config = folder / "keys.toml"
    key = add_key(config, tenant=name, trust_user_headers=True)
    flags = ("--config", config, "--kv-tokens", _CONTEXT, "--predictor", "prompt-length")
    with run_server(*flags, model=str(model)) as server:
        try:
            version, output = client.run(
                ClientSandbox(installed, folder, work, server.url, key, _CONTEXT)
            )
        except (OSError, subprocess.SubprocessError, RuntimeError) as error:
            print(f"{name}: FAILED. {error}", flush=True)
            return False
        turns = _second_turns(server)
    finished = output.count(DONE) >= client.loops
    cached = len(turns) >= client.loops and all(
        cached_tokens >= 0.95 * first_tokens for _, cached_tokens, first_tokens in turns
    )
    print(f"{name} {version}: {'ok' if finished and cached else 'FAILED'}", flush=True)
    for tenant, cached_tokens, first_tokens in turns:
        found = f"{cached_tokens:,} of the first's {first_tokens:,} tokens"
        print(f"  {tenant}: the second turn found {found} cached")
    if not finished:
        print(output[-3000:])
    return finished and cached


def main(installed: str, *names: str) -> int:
    rerun_isolated()
    passed = []
    for name in names or CLIENTS:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            passed.append(try_one(name, CLIENTS[name], Path(installed).absolute(), Path(folder)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
