"""What reaches the model in each dialect: schemas, past reasoning, and unreadable attachments."""

import json
from itertools import pairwise

import pytest
from helpers import CHAT, http, user
from PIL import Image
from samples.sample_images import encoded, picture, shown
from tiny_models.vision_server import vision_server

PIXELS = "iVBORw0KGgo="
URL = f"data:image/png;base64,{PIXELS}"
TOKEN_COUNT_PATHS = {
    CHAT: f"{CHAT}/input_tokens",
    "/v1/responses": "/v1/responses/input_tokens",
    "/v1/messages": "/v1/messages/count_tokens",
}


def prompt_getter(server, monkeypatch):
    """Return a function that sends a request, and returns its prompt's text or else its error."""
    tasks = []
    submit = server.service.submit

    def recording_submit(given, *more):
        tasks.extend(given)
        return submit(given, *more)

    def send(path, body):
        body = {"max_tokens": 1, "options": {"num_predict": 1}, "stream": False} | body
        response = http(server, "POST", path, json=body)
        if response.status_code != 200:
            return f"{response.status_code} {response.text}"
        if path in TOKEN_COUNT_PATHS:
            count = http(server, "POST", TOKEN_COUNT_PATHS[path], json=body).json()
            assert count["input_tokens"] == len(tasks[-1].tokens)
        pieces = server.service.catalog.find().codec.pieces_with_special
        starts = {image.start for image in tasks[-1].images}
        return b"".join(
            (b"<seen>" if at in starts else b"") + (pieces[token] if token >= 0 else b"")
            for at, token in enumerate(tasks[-1].tokens)
        ).decode()

    monkeypatch.setattr(server.service, "submit", recording_submit)
    return send


@pytest.fixture
def prompt_of(scripted, monkeypatch):
    return prompt_getter(scripted, monkeypatch)


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    yield from vision_server(tmp_path_factory, kv_tokens=8192)


@pytest.fixture
def vision_prompt_of(vision, monkeypatch):
    return prompt_getter(vision, monkeypatch)


def with_schema(schema, strict=False):
    """Return a path and a body for each route that takes a response schema."""
    named = {"name": "a", "schema": schema, "strict": strict}
    chat = {"messages": user("Hi")}
    typed = {"type": "json_schema"}
    return [
        (CHAT, chat | {"response_format": typed | {"json_schema": named}}),
        ("/v1/responses", {"input": "Hi", "text": {"format": typed | named}}),
        ("/v1/messages", chat | {"output_config": {"format": typed | {"schema": schema}}}),
        (CHAT, chat | {"json_schema": schema}),
        ("/api/chat", chat | {"format": schema}),
        ("/api/generate", {"prompt": "Hi", "format": schema}),
    ]


def test_a_schemas_descriptions_reach_the_prompt(prompt_of):
    age = {"type": "integer", "description": "Âge in months"}
    schema = {"type": "array", "items": {"$ref": "#/$defs/pet"}}
    schema["$defs"] = {"pet": {"type": "object", "properties": {"age": age}}}
    for path, body in with_schema(schema):
        assert "Âge in months" in prompt_of(path, body).partition("<|im_start|>user")[0], path
    form = {"type": "json_schema", "description": "A pet", "schema": {"type": "object"}}
    assert "A pet" in prompt_of("/v1/responses", {"input": "Hi", "text": {"format": form}})
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    nested = {"type": "json_schema", "json_schema": form}
    prompt = prompt_of(CHAT, {"messages": messages, "response_format": nested})
    assert "Be brief.\n\nAnswer in JSON" in prompt and "A pet" in prompt


def test_a_schema_that_the_grammar_conveys_leaves_the_prompt_alone(prompt_of):
    schema = {"type": "object", "properties": {"description": {"type": "string"}}}
    assert prompt_of(*with_schema(schema)[0]) == prompt_of(CHAT, {"messages": user("Hi")})


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "items": [{"type": "array", "uniqueItems": True}]}),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}),
        ("dependencies", {"type": "object", "dependencies": {"a": ["b"]}}),
        ("pattern", {"type": "string", "pattern": "^(?!-)"}),
        ("pattern", {"type": "string", "pattern": r"(?<n>a)\k<n>"}),
        ("maximum", {"type": "number", "maximum": 1.7e308}),
        ("minimum", {"type": "number", "minimum": 5e-324}),
        ("multipleOf", {"type": "number", "multipleOf": 1 / 3}),
        ("maxLength", {"type": "string", "maxLength": 2**53 - 1}),
        ("uniqueItems", {"$ref": "#/components/a", "components": {"a": {"uniqueItems": True}}}),
    ],
)
def test_only_a_strict_schema_is_refused_for_what_no_grammar_holds(prompt_of, keyword, schema):
    for path, body in with_schema(schema):
        if path != "/v1/messages":  # Anthropic's is always strict.
            assert f'"{keyword}"' in prompt_of(path, body).partition("Answer in JSON")[2], path
    assert prompt_of("/completion", {"prompt": "Hi", "json_schema": schema}).endswith("Hi")
    for path, body in with_schema(schema, strict=True)[:3]:
        assert prompt_of(path, body).startswith("400"), path


def test_a_reference_may_point_into_a_part_that_is_relaxed(scripted):
    properties = {"a": {"oneOf": [{"const": 1}]}, "b": {"$ref": "#/properties/a/oneOf/0"}}
    properties["c"] = {"type": "array", "items": {"$ref": "#/properties/c"}, "maxItems": 0.0}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    body = with_schema(schema | {"additionalProperties": False})[0][1]
    reply = http(scripted, "POST", CHAT, json=body | {"reasoning_effort": "none"}).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 1, "b": 1, "c": []}


def test_phps_empty_objects_are_read(prompt_of, scripted):
    inner = {"type": "object", "properties": [], "required": [], "additionalProperties": False}
    schema = inner | {"properties": {"a": inner}, "required": ["a"], "$defs": [], "enum": None}
    schema["properties"] |= {"lua": {"type": "object", "required": {}}}
    for path, body in with_schema(schema, strict=True):
        assert prompt_of(path, body).startswith("<s>"), path
    body = with_schema(schema)[0][1] | {"reasoning_effort": "none"}
    reply = http(scripted, "POST", CHAT, json=body).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": {}}

    for parameters in (inner, []):
        tool = {"name": "f", "parameters": parameters}
        chat = {"messages": user("Hi"), "tools": [{"type": "function", "function": tool}]}
        responses = {"input": "Hi", "tools": [{"type": "function", **tool}]}
        anthropic = chat | {"tools": [{"name": "f", "input_schema": parameters}]}
        for path, body in (
            (CHAT, chat | {"tool_choice": "required"}),
            ("/v1/responses", responses | {"tool_choice": "required"}),
            ("/v1/messages", anthropic | {"tool_choice": {"type": "any"}}),
            ("/api/chat", chat | {"options": []}),
        ):
            assert '"properties": {}' in prompt_of(path, body), path


@pytest.mark.parametrize("thinking", ["Hm, so.", [{"type": "text", "text": "Hm, so."}]])
def test_past_thinking_parts_become_reasoning(prompt_of, thinking):
    parts = [
        {"type": "thinking", "thinking": thinking, "signature": "s"},
        {"type": "redacted_thinking", "data": "secret"},
        {"type": "text", "text": "It is"},
    ]
    # The template keeps only the reasoning of the turn that is under way.
    messages = [*user("Hi"), {"role": "assistant", "content": parts}]
    items = [messages[0], messages[1] | {"status": "incomplete"}]
    for path in TOKEN_COUNT_PATHS:
        body = {"messages": messages, "input": items, "thinking": {"type": "adaptive"}}
        prompt = prompt_of(path, body)
        assert prompt.endswith("<think>Hm, so.</think>\n\nIt is"), path
        later = [*messages, *user("Go on")]
        assert "assistant\nIt is<" in prompt_of(path, {"messages": later, "input": later}), path


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm, so.", "text": None},
        {"type": "think", "think": "Hm, so."},
        {"type": "reasoning", "reasoning": "Hm, so."},
        {"type": "reasoning_text", "text": "Hm, so."},
        {"type": "reasoning_content", "reasoning_content": {"text": "Hm, so."}},
    ],
)
def test_other_clients_past_reasoning_is_read_too(prompt_of, part):
    parts = [part, {"type": "text", "text": "It is", "refusal": None}]
    prompt = prompt_of(CHAT, {"messages": [*user("Hi"), {"role": "assistant", "content": parts}]})
    assert prompt.endswith("<think>Hm, so.</think>\n\nIt is")


def test_an_image_that_another_server_made_ends_no_conversation(prompt_of):
    made = {"type": "image_generation_call", "id": "i", "result": PIXELS}
    prompt = prompt_of("/v1/responses", {"input": [*user("Draw"), made, *user("Well?")]})
    assert "(image_generation_call) was left out" in prompt


def conversation(path, attachment, place, copies=1):
    """Return a body with an attachment in its newest message, an older one, or a tool's result."""
    text = {"type": "input_text" if path == "/v1/responses" else "text", "text": "See"}
    content = {"content": [*[attachment] * copies, text]}
    if path == "/api/chat":
        content = {"content": "See", "images": [attachment] * copies}
    call = {"id": "c", "name": "f", "function": {"name": "f", "arguments": {}}}
    result = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", **content}]
    if path == "/v1/responses":
        result = [{"type": "function_call", "call_id": "c", "name": "f"}]
        result += [{"type": "function_call_output", "call_id": "c", "output": content["content"]}]
    elif path == "/v1/messages":
        result = [{"role": "assistant", "content": [{"type": "tool_use", **call}]}]
        result += user([{"type": "tool_result", "tool_use_id": "c", **content}])
    attached = {"role": "user", **content}
    messages = {
        "new": [*user("Hi"), {"role": "assistant", "content": "Yes?"}, attached],
        "old": [attached, {"role": "assistant", "content": "No."}, *user("Well?")],
        "refused": [attached, *user("Never mind.")],
        "result": [*user("Hi"), *result],
        "after a result": [*user("Hi"), *result, attached],
    }[place]
    return {"messages": messages, "input": messages}


@pytest.mark.parametrize(
    ("path", "attachment", "named"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": URL}}, "An image"),
        (CHAT, {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}, "An image"),
        (CHAT, {"type": "file", "file": {"filename": "a.pdf", "file_data": PIXELS}}, "a.pdf"),
        (CHAT, {"type": "input_audio", "input_audio": {"data": PIXELS}}, "input_audio"),
        (CHAT, {"type": "document_url", "document_url": "a.pdf", "text": None}, "document_url"),
        ("/v1/messages", {"type": "audio", "data": PIXELS, "text": None}, "audio"),
        ("/v1/messages", {"type": "resource", "resource": {"blob": PIXELS}}, "resource"),
        ("/v1/responses", {"type": "input_image", "image_url": URL}, "An image"),
        ("/v1/responses", {"type": "input_image", "file_id": "f"}, "input_image"),
        ("/v1/responses", {"type": "input_file", "filename": "a.pdf"}, "a.pdf"),
        ("/v1/messages", {"type": "image", "source": {"data": PIXELS}}, "An image"),
        ("/v1/messages", {"type": "document", "source": {"type": "base64"}}, "document"),
        ("/v1/messages", {"type": "web_search_tool_result"}, "web_search_tool_result"),
        ("/api/chat", PIXELS, "An image"),
    ],
)
def test_a_note_replaces_an_unreadable_attachment_unless_it_is_new(
    prompt_of, path, attachment, named
):
    assert prompt_of(path, conversation(path, attachment, "new")).startswith("400")
    for place in ("old", "refused", "result", "after a result"):
        lines = prompt_of(path, conversation(path, attachment, place)).splitlines()
        assert any(named in line and "was left out" in line for line in lines), (place, lines)


def test_many_or_large_old_images_end_no_conversation(prompt_of):
    body = conversation("/api/chat", "A" * (5 << 20), "old")
    body["messages"][0]["images"] += [PIXELS] * 64
    assert prompt_of("/api/chat", body).count("An image was left out") == 65


def image_part(path, data):
    url = data if "://" in data[:16] else f"data:image/png;base64,{data}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        "/v1/responses": {"type": "input_image", "image_url": url},
        "/v1/messages": {"type": "image", "source": {"data": data}},
        "/api/chat": data,
    }[path]


@pytest.mark.model
@pytest.mark.parametrize("path", [*TOKEN_COUNT_PATHS, "/api/chat"])
def test_a_vision_model_is_told_of_an_old_image_that_it_cannot_take(vision_prompt_of, path):
    for data, cause in (
        (picture(1)[:80], "damaged"),
        (picture(1, format="TIFF"), "none of PNG"),
        ("é", "base64"),
        (encoded(Image.new("1", (3000, 2))), "as long as wide"),
        ("http://127.0.0.1:1/a.png", "cannot see"),
    ):
        part = image_part(path, data)
        assert vision_prompt_of(path, conversation(path, part, "new")).startswith("400")
        for place in ("old", "result"):
            prompt = vision_prompt_of(path, conversation(path, part, place))
            assert "An image was left out" in prompt and cause in prompt, (place, prompt)
    for place in ("old", "result"):
        prompt = vision_prompt_of(path, conversation(path, image_part(path, picture(1)), place))
        assert prompt.count("<seen>") == 1 and "left out" not in prompt


@pytest.mark.model
def test_what_is_too_large_or_no_image_leaves_the_old_images_beside_it(vision_prompt_of):
    vast = encoded(Image.new("1", (6000, 5000)))
    parts = [*shown(vast, picture(1), "A" * (15 << 20)), {"type": "file", "filename": "a.pdf"}]
    prompt = vision_prompt_of(CHAT, {"messages": [*user(parts), *user("Well?")]})
    assert all(told in prompt for told in ("25,000,000 pixels", "over 10 MiB", "a.pdf"))
    assert prompt.count("<seen>") == 1


def screenshots(path, results, each=1):
    """Return an agent's conversation, with `each` images in each of its tools' results."""
    part = image_part(path, picture(1, (28, 28)))
    question, *step = conversation(path, part, "result", each)["messages"]
    return {key: [question, *step * results] for key in ("messages", "input")}


@pytest.mark.model
@pytest.mark.parametrize("path", [*TOKEN_COUNT_PATHS, "/api/chat"])
def test_the_oldest_images_make_room_for_new_ones(vision_prompt_of, path):
    left_out, _, rest = vision_prompt_of(path, screenshots(path, 5, 13)).partition("<seen>")
    assert (left_out.count("left out"), rest.count("left out"), rest.count("<seen>")) == (32, 0, 32)


@pytest.mark.model
def test_leaving_images_out_changes_the_start_of_a_prompt_once_in_32_turns(vision):
    def written(messages):
        return http(vision, "POST", "/apply-template", json={"messages": messages})

    counts = (63, 64, 65, 66, 96, 97, 128)
    prompts = [written(screenshots(CHAT, n)["messages"]).json()["prompt"] for n in counts]
    assert [prompt.count("<__media__>") for prompt in prompts] == [63, 64, 33, 34, 64, 33, 64]
    kept = [later.startswith(earlier) for earlier, later in pairwise(prompts)]
    assert kept == [True, False, True, True, False, True]
    earlier = [*user(shown(picture(1))), {"role": "assistant", "content": "Yes."}]
    prompt = written([*earlier, *user(shown(*[picture(2)] * 64))]).json()["prompt"]
    assert (prompt.count("left out"), prompt.count("<__media__>")) == (1, 64)
    assert "over 64 images" in written([*earlier, *user(shown(*[picture(2)] * 65))]).text


@pytest.mark.model
def test_an_image_has_no_token_ids_to_return(vision_prompt_of):
    body = {"messages": user(shown(picture(1))), "return_token_ids": True}
    assert "`return_token_ids` is not supported" in vision_prompt_of(CHAT, body)
