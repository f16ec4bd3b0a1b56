"""Builds the grammars for structured output and forced tool calls, in llguidance's Lark syntax.

`structured_output` is the entry point. It writes its rules with `lark_builder`, and has
`tool_arguments` handle the families whose arguments are not JSON. `gbnf_to_lark` stands apart: it
translates a grammar that a client wrote for llama.cpp. The backend compiles and applies them all.
"""
