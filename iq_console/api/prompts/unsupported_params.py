"""Lists the sampling fields of vLLM, SGLang and other servers that this server does not support.

Ignoring such a field would return an answer that was not asked for, so it is rejected by name. A
value that has no effect is accepted, because many clients send every field that they know.
"""

from __future__ import annotations

from iq_console.api.http.json_decoding import UnsupportedField

_USE_SCHEMA = UnsupportedField("use `response_format`, `json_schema` or `grammar`.")
_NO_PLUGINS = UnsupportedField("this server has no plug-ins for sampling. Leave it out.")
_NO_BUDGET_TEXT = UnsupportedField("reasoning ends with the chat format's own markup.")
_USE_OPENAI_ROUTE = UnsupportedField("use /v1/chat/completions or /v1/completions.")
_NO_INTERNALS = UnsupportedField("only tokens and their logprobs are returned.")
_NO_BEAMS = UnsupportedField("there is no beam search. Ask for `n` answers and choose among them.")
_USE_MIN_P = UnsupportedField("use `min_p` or `top_p`.")
_USE_DRY = UnsupportedField("use `dry_multiplier`.")

# OpenAI's two completion endpoints do support these fields.
TOKEN_ID_FIELDS = ("return_token_ids", "return_tokens_as_token_ids")

UNSUPPORTED_SAMPLING_FIELDS = {
    "structured_outputs": _USE_SCHEMA,
    "guided_json": _USE_SCHEMA,
    "guided_regex": _USE_SCHEMA,
    "guided_choice": _USE_SCHEMA,
    "guided_grammar": _USE_SCHEMA,
    "guided_whitespace_pattern": _USE_SCHEMA,
    "regex": _USE_SCHEMA,
    "ebnf": _USE_SCHEMA,
    "structural_tag": _USE_SCHEMA,
    "logits_processors": _NO_PLUGINS,
    "custom_logit_processor": _NO_PLUGINS,
    "custom_params": _NO_PLUGINS,
    "vllm_xargs": _NO_PLUGINS,
    "watermarking": _NO_PLUGINS,
    "reasoning_budget_message": _NO_BUDGET_TEXT,
    "reasoning_budget_start_tag": _NO_BUDGET_TEXT,
    "reasoning_budget_end_tag": _NO_BUDGET_TEXT,
    "reasoning_budget_end_tags": _NO_BUDGET_TEXT,
    "return_token_ids": _USE_OPENAI_ROUTE,
    "return_tokens_as_token_ids": _USE_OPENAI_ROUTE,
    "return_hidden_states": _NO_INTERNALS,
    "return_routed_experts": _NO_INTERNALS,
    "use_beam_search": _NO_BEAMS,
    "early_stopping": _NO_BEAMS,
    "num_beams": _NO_BEAMS._replace(neutral_values=(1,)),
    "length_penalty": _NO_BEAMS._replace(neutral_values=(1,)),
    "tfs_z": _USE_MIN_P._replace(neutral_values=(0, 1)),
    "tfs": _USE_MIN_P._replace(neutral_values=(0, 1)),
    "reasoning_format": UnsupportedField(
        "this value. Use `auto`, `none` or `hidden`.",
        # The first three supported values are llama-server's, and the others are Groq's.
        neutral_values=("auto", "deepseek", "none", "parsed", "raw", "hidden"),
    ),
    "top_a": _USE_MIN_P,
    "no_repeat_ngram_size": _USE_DRY,
    "repetition_detection": _USE_DRY,
    "allowed_token_ids": UnsupportedField(
        "give each of them a `logit_bias` of 100, or use `grammar`."
    ),
    "bad_words": UnsupportedField("use `logit_bias`."),
    "stop_regex": UnsupportedField("use `stop`, or `grammar`."),
    "preserved_tokens": UnsupportedField("send `skip_special_tokens: false`."),
    "lora_path": UnsupportedField("merge the adapter into a GGUF, and serve that."),
    "prompt_logprobs": UnsupportedField(
        "the prompt's own logprobs are not computed.", neutral_values=()
    ),
    "logprob_token_ids": UnsupportedField("use `top_logprobs`."),
    "prompt_embeds": UnsupportedField("send the prompt as text or tokens."),
    "truncate_prompt_tokens": UnsupportedField("shorten the prompt. /tokenize counts its tokens."),
    "chat_template": UnsupportedField(
        "the operator sets the template. Use `chat_template_kwargs`."
    ),
    "documents": UnsupportedField("put them in a message, or in `chat_template_kwargs`."),
}

UNSUPPORTED_WITH_RAW_PROMPT = {
    "response_format": UnsupportedField(
        "use `json_schema`, or /v1/chat/completions.", neutral_values=({"type": "text"},)
    )
}
