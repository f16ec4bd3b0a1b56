"""Chat formats: renders a conversation as a model's prompt, and parses the model's output.

`chat_format.ChatFormat` is the entry point, and each model has one. It finds the model's family
(Qwen, Mistral, gpt-oss and so on) in `known_families`, which is written in the terms of
`family_spec`. That one declaration drives three folders:

- `render` runs the Jinja chat template.
- `parse` is the streaming reasoning parser and tool parser.
- `grammar` builds the grammars for structured output and for forced tool calls.

They share `json_schema`, which interprets the schemas of tools, and `special_token_placeholders`,
which keeps real special tokens apart from text that only spells them.
"""
