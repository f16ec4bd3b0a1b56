"""Post-processes the text that a model generates.

`answer_parser.py` splits an answer into content, reasoning and tool calls. It has
`strict_tool_calls.py` validate the calls of tools that the client marked `strict`.
"""
