"""A stand-in for a plain OpenAI-compatible server, on loopback and on a thread of its own.

A token of a prompt is a word, so the counts in `usage` differ from any estimate by bytes. An
answer is " w0 w1 w2...". It has N tokens if the prompt ends with "say N", and else 8.
"""

import asyncio
import json
import re
import threading
from collections import deque
from dataclasses import dataclass

from aiohttp import web

from upstreams.stand_in_answers import FORMATS
from upstreams.stand_in_engine import Engine, Sequence

_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_PROMPT_FIELDS = ("tools", "instructions", "system", "messages", "input", "prompt")
# Each of these faults strikes after the request has been read. A number is an HTTP status.
FAULTS = (
    "hang",  # It never replies.
    "disconnect",  # It closes the connection without a reply.
    "crash",  # It closes every connection and stops listening, until `start`.
    "redirect",  # It replies 307, to its own /elsewhere.
    "not_json",  # It replies 200, with a web page.
    "cut",  # It closes the connection after two tokens.
    "end_early",  # It ends the response properly after two tokens, with no last event.
    "stream_error",  # It reports an error after two tokens.
    "stall",  # It sends two tokens, and then nothing.
)


@dataclass
class Received:
    """A request as it reached the stand-in."""

    method: str
    path: str
    headers: dict  # The names are in lower case.
    raw: bytes
    outcome: str = "open"  # It becomes "answered", "cancelled" or "fault".

    @property
    def body(self):
        return json.loads(self.raw)


class Refusal(Exception):
    """An error reply, whose arguments are its status and its message."""


class StandIn:
    """A test may change any attribute, here or in `engine`, while the server runs."""

    kind = "other"
    generating_routes = ("/v1/chat/completions", "/v1/completions")
    checks_model = True
    finishes_in_own_chunk = True
    choice_fields = chunk_fields = {}

    def __init__(self, models=("tiny",), key="", context_tokens=8192, port=0, **options):
        self.models = list(models)
        self.key = key
        self.context_tokens = context_tokens
        self.port = port
        self.embeds = options.pop("embeds", False)  # Whether its models embed and do not generate.
        self.tells_usage = options.pop("tells_usage", True)
        self.tells_cached_tokens = options.pop("tells_cached_tokens", False)
        self.has_metrics = options.pop("has_metrics", self.kind == "vLLM")
        self.loading = options.pop("loading", False)  # While it loads, every reply is 503.
        self.kills_on = None  # A request whose body has this text crashes the server.
        self.engine = Engine(**options)
        self.received = []
        self._faults = deque()
        self._thawed = threading.Event()
        self._thread = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def posts(self):
        """The requests other than polls, in the order of their arrival."""
        return [request for request in self.received if request.method != "GET"]

    def start(self):
        """Listens, on the same port as before and with an empty prefix cache."""
        self.stop()
        self.engine.forget_prefixes()
        listening = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listening)])
        self._thread.daemon = True
        self._thread.start()
        assert listening.wait(30)
        return self

    def stop(self):
        """Closes every connection at once and stops listening, as a killed server does."""
        self.thaw()
        if self._thread and self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()

    def pause(self, after_steps=0):
        """Generates nothing after this many more steps. Requests still queue, and polls work."""
        self.engine.steps_left = after_steps

    def resume(self):
        self.engine.steps_left = float("inf")

    def freeze(self):
        """Reacts to nothing until `thaw`, as after SIGSTOP. The kernel still connects."""
        frozen = threading.Event()
        self._thawed.clear()
        self._loop.call_soon_threadsafe(lambda: (frozen.set(), self._thawed.wait()))
        frozen.wait()

    def thaw(self):
        self._thawed.set()

    def close_connections(self):
        """Closes the open connections and goes on listening, as a keep-alive timeout does."""
        self._loop.call_soon_threadsafe(self._abort_connections)

    def fail_next(self, *faults):
        """Gives each of the next inference requests one of `FAULTS`, or an HTTP status."""
        assert all(isinstance(fault, int) or fault in FAULTS for fault in faults)
        self._faults.extend(faults)

    def routes(self):
        """Returns the function that gives the reply to each method and path that needs no queue."""
        return {("GET", "/v1/models"): self.list_models}

    def list_models(self, _):
        return {"object": "list", "data": [self.model_card(name) for name in self.models]}

    def model_card(self, name):
        return {"id": name, "object": "model", "created": 1_700_000_000, "owned_by": "system"}

    def needs_key(self, path):
        return True

    def unauthorized(self, offered_key):
        return self.error_body(401, f"Incorrect API key provided: {offered_key}")

    def error_body(self, status, message):
        return {"error": {"message": message, "type": "invalid_request_error", "code": None}}

    def answer_id(self, prefix, body, random_id):
        return prefix + random_id

    def answer_model(self, body):
        return body.get("model") or self.models[0]

    def salt(self, body):
        return ""

    def check(self, body):
        """Raises a `Refusal` if the server would not take this request."""
        if self.checks_model and body.get("model") and body["model"] not in self.models:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")

    async def _serve(self, listening):
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        listener = await self._loop.create_server(self._server, "127.0.0.1", self.port, backlog=512)
        self.port = listener.sockets[0].getsockname()[1]
        stepping = asyncio.create_task(self.engine.run())
        listening.set()
        await self._stopping.wait()
        listener.close()
        self._abort_connections()
        stepping.cancel()
        await asyncio.sleep(0)

    def _abort_connections(self):
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(request.method, request.path, headers, await request.content.read())
        self.received.append(received)
        outcome = "cancelled"
        try:
            reply = await self._reply(request, received)
            outcome = "answered"
        except Refusal as refusal:
            reply = web.json_response(self.error_body(*refusal.args), status=refusal.args[0])
            outcome = "answered"
        except ConnectionError:
            reply = web.Response()
        finally:
            if received.outcome == "open":
                received.outcome = outcome
        return reply

    async def _reply(self, request, received):
        offered_key = received.headers.get("authorization", "").removeprefix("Bearer ")
        if self.key and offered_key != self.key and self.needs_key(request.path):
            return web.json_response(self.unauthorized(offered_key), status=401)
        if self.loading:
            raise Refusal(503, "The model is loading.")
        if handler := self.routes().get((request.method, request.path)):
            reply = handler(_parse(received.raw) if received.raw else {})
            return web.Response(text=reply) if isinstance(reply, str) else web.json_response(reply)
        served = ("/v1/embeddings", "/v1/rerank") if self.embeds else self.generating_routes
        if request.method != "POST" or request.path not in served:
            return web.json_response({"detail": "Not Found"}, status=404)
        body = _parse(received.raw)
        self.check(body)
        fault = self._faults.popleft() if self._faults else None
        if self.kills_on and self.kills_on.encode() in received.raw:
            fault = "crash"
        if fault:
            received.outcome = "fault"
        reply = await self._fail_at_once(request, fault)
        if reply is not None:
            return reply
        if self.embeds:
            return web.json_response(await self._pool(request.path, body))
        return await self._generate(request, body, fault)

    async def _fail_at_once(self, request, fault):
        if isinstance(fault, int):
            raise Refusal(fault, f"The stand-in was told to reply {fault}.")
        if fault == "redirect":
            return web.Response(status=307, headers={"location": f"{self.url}/elsewhere"})
        if fault == "not_json":
            return web.Response(text="<html>Welcome</html>", content_type="text/html")
        if fault == "crash":
            self._stopping.set()
        if fault == "disconnect":
            request.transport.abort()
        if fault in ("hang", "crash", "disconnect"):
            await asyncio.Future()
        return None

    def _sequences(self, body, prompts):
        limit = next((body[name] for name in _LIMIT_FIELDS if body.get(name) is not None), None)
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise Refusal(400, f"max_tokens must be at least 1, got {limit}.")
        output = asyncio.Queue()
        sequences = []
        for prompt in prompts:
            room = self.context_tokens - len(prompt)
            if room < (limit or 1):
                message = f"This model's maximum context length is {self.context_tokens} tokens."
                raise Refusal(400, message)
            asked = re.search(r"say (\d+)\W*$", " ".join(prompt[-3:]))
            natural = room + 1 if body.get("ignore_eos") else int(asked[1]) if asked else 8
            length = max(1, min(natural, limit or room))
            reason = "stop" if length == natural else "length"
            for _ in range(body.get("n") or 1):
                sequence = Sequence(len(sequences), prompt, length, reason, self.salt(body), output)
                sequences.append(sequence)
        return sequences

    async def _tokens(self, sequences):
        """Runs the sequences, and yields each sequence, its token and whether that is its last."""
        for sequence in sequences:
            self.engine.add(sequence)
        for _ in range(sum(sequence.length for sequence in sequences)):
            yield await sequences[0].output.get()

    async def _generate(self, request, body, fault):
        sequences = self._sequences(body, prompts_of(body))
        answer = FORMATS[request.path](self, body, sequences)
        stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})

        async def send(events):
            if body.get("stream"):
                for event in events:
                    await stream.write(answer.encode(event))

        try:
            if body.get("stream"):
                await stream.prepare(request)  # The status comes before the request has started.
            sent = 0
            async for token in self._tokens(sequences):
                await send([*(() if sent else answer.opening()), *answer.token(*token)])
                sent += 1
                if fault and sent == 2:
                    break
            if fault == "cut":
                request.transport.close()
            if fault in ("cut", "stall"):
                await asyncio.Future()
            if fault and not body.get("stream"):
                raise Refusal(500, "The engine failed.")
            if fault != "end_early":
                await send(answer.error("The engine failed.") if fault else answer.ending())
        finally:
            for sequence in sequences:
                self.engine.abort(sequence)
        return stream if body.get("stream") else web.json_response(answer.whole())

    async def _pool(self, path, body):
        """Embeds or reranks. Each input takes a slot for one step."""
        inputs = body.get("documents") or body.get("input") or []
        texts = list(map(_words, inputs)) if isinstance(inputs, list) else [_words(inputs)]
        sequences = self._sequences({"max_tokens": 1}, texts)
        try:
            async for _ in self._tokens(sequences):
                pass
        finally:
            for sequence in sequences:
                self.engine.abort(sequence)
        tokens = sum(map(len, texts))
        reply = {"id": "embd-0", "model": self.answer_model(body)}
        reply["usage"] = {"prompt_tokens": tokens, "total_tokens": tokens}
        if path == "/v1/rerank":
            scores = [{"index": i, "relevance_score": 1 / (i + 1)} for i in range(len(texts))]
            return reply | {"results": scores}
        data = [
            {"index": index, "object": "embedding", "embedding": [float(len(words)), 1.0]}
            for index, words in enumerate(texts)
        ]
        return reply | {"object": "list", "data": data}


def _parse(raw):
    try:
        body = json.loads(raw)
    except ValueError as error:
        raise Refusal(400, f"JSON decode error: {error}") from None
    if not isinstance(body, dict):
        raise Refusal(400, "The body must be an object.")
    return body


def _words(value):
    if isinstance(value, dict):
        return _words([value[name] for name in sorted(value, key=lambda name: name != "role")])
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    return [] if value is None else str(value).split()


def prompts_of(body):
    """Returns the tokens of each prompt of a request."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return [_words(one) for one in prompt]
    words = _words([body.get(name) for name in _PROMPT_FIELDS])
    if not words:
        raise Refusal(400, "The request has no prompt.")
    return [words]
