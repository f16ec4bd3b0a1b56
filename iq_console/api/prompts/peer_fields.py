"""Other servers' sampling fields that cannot be obeyed here.

Ignoring one would return an answer that was not asked for, so it is refused by name. Its neutral
value is accepted, since many clients send every field that they know.
"""

from __future__ import annotations

from iq_console.api.bodies import Refusal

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
    **dict.fromkeys(_CONSTRAINTS, Refusal("use `response_format`, `json_schema` or `grammar`.")),
    **dict.fromkeys(_PLUGINS, Refusal("this server has no plug-ins for sampling. Leave it out.")),
    **dict.fromkeys(_BUDGET_TEXTS, Refusal("a thought ends with the chat format's own markup.")),
    **dict.fromkeys(TOKEN_ID_FIELDS, Refusal("use /v1/chat/completions or /v1/completions.")),
    **dict.fromkeys(_INTERNALS, Refusal("only tokens and their logprobs are returned.")),
    **dict.fromkeys(("use_beam_search", "early_stopping"), Refusal(_NO_BEAMS)),
    **dict.fromkeys(("num_beams", "length_penalty"), Refusal(_NO_BEAMS, neutral=(1,))),
    **dict.fromkeys(("tfs_z", "tfs"), Refusal(_USE_MIN_P, neutral=(0, 1))),
    "reasoning_format": Refusal("this value. Use `auto`, `none` or `hidden`.", _OBEYED_FORMATS),
    "top_a": Refusal(_USE_MIN_P),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "repetition_detection"), Refusal("use `dry_multiplier`.")
    ),
    "allowed_token_ids": Refusal("give each of them a `logit_bias` of 100, or use `grammar`."),
    "bad_words": Refusal("use `logit_bias`."),
    "stop_regex": Refusal("use `stop`, or `grammar`."),
    "preserved_tokens": Refusal("send `skip_special_tokens: false`."),
    "lora_path": Refusal("merge the adapter into a GGUF, and serve that."),
    "prompt_logprobs": Refusal("the prompt's own logprobs are not computed.", neutral=()),
    "logprob_token_ids": Refusal("use `top_logprobs`."),
    "prompt_embeds": Refusal("send the prompt as text or tokens."),
    "truncate_prompt_tokens": Refusal("shorten the prompt. /tokenize counts its tokens."),
    "chat_template": Refusal("the operator sets the template. Use `chat_template_kwargs`."),
    "documents": Refusal("put them in a message, or in `chat_template_kwargs`."),
}
UNSUPPORTED_WITH_RAW_PROMPT = {
    "response_format": Refusal("use `json_schema`, or /v1/chat/completions.", ({"type": "text"},))
}
