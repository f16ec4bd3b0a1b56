"""Other servers' sampling fields that cannot be obeyed here.

Ignoring one would return an answer that was not asked for, so it is refused by name. Its neutral
value is accepted, since many clients send every field that they know.
"""

from __future__ import annotations

from iq_console.api.http.json_decoding import UnsupportedField

_CONSTRAINTS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("guided_whitespace_pattern", "regex", "ebnf", "structural_tag"),
)
_PLUGINS = (
    *("logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs"),
    "watermarking",
)
_BUDGET_TEXTS = (
    *("reasoning_budget_message", "reasoning_budget_start_tag"),
    *("reasoning_budget_end_tag", "reasoning_budget_end_tags"),
)
TOKEN_ID_FIELDS = ("return_token_ids", "return_tokens_as_token_ids")
_INTERNALS = ("return_hidden_states", "return_routed_experts")
# The first three are llama-server's, and the rest are Groq's.
_OBEYED_FORMATS = ("auto", "deepseek", "none", "parsed", "raw", "hidden")
_NO_BEAMS = "there is no beam search. Ask for `n` answers and choose among them."
_USE_MIN_P = "use `min_p` or `top_p`."

UNSUPPORTED = {
    **dict.fromkeys(
        _CONSTRAINTS, UnsupportedField("use `response_format`, `json_schema` or `grammar`.")
    ),
    **dict.fromkeys(
        _PLUGINS, UnsupportedField("this server has no plug-ins for sampling. Leave it out.")
    ),
    **dict.fromkeys(
        _BUDGET_TEXTS, UnsupportedField("a thought ends with the chat format's own markup.")
    ),
    **dict.fromkeys(
        TOKEN_ID_FIELDS, UnsupportedField("use /v1/chat/completions or /v1/completions.")
    ),
    **dict.fromkeys(_INTERNALS, UnsupportedField("only tokens and their logprobs are returned.")),
    **dict.fromkeys(("use_beam_search", "early_stopping"), UnsupportedField(_NO_BEAMS)),
    **dict.fromkeys(("num_beams", "length_penalty"), UnsupportedField(_NO_BEAMS, neutral=(1,))),
    **dict.fromkeys(("tfs_z", "tfs"), UnsupportedField(_USE_MIN_P, neutral=(0, 1))),
    "reasoning_format": UnsupportedField(
        "this value. Use `auto`, `none` or `hidden`.", _OBEYED_FORMATS
    ),
    "top_a": UnsupportedField(_USE_MIN_P),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "repetition_detection"), UnsupportedField("use `dry_multiplier`.")
    ),
    "allowed_token_ids": UnsupportedField(
        "give each of them a `logit_bias` of 100, or use `grammar`."
    ),
    "bad_words": UnsupportedField("use `logit_bias`."),
    "stop_regex": UnsupportedField("use `stop`, or `grammar`."),
    "preserved_tokens": UnsupportedField("send `skip_special_tokens: false`."),
    "lora_path": UnsupportedField("merge the adapter into a GGUF, and serve that."),
    "prompt_logprobs": UnsupportedField("the prompt's own logprobs are not computed.", neutral=()),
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
        "use `json_schema`, or /v1/chat/completions.", ({"type": "text"},)
    )
}
