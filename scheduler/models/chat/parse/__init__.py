"""The streaming reasoning parser and tool parser, for every model family.

`output_parser` is the entry point. It separates reasoning from content, and produces the
`output_deltas`. At a tool call it hands over to `tool_parser`, which has the arguments converted to
JSON by `json_arguments` or `tagged_arguments`. They all read from one `stream_cursor`.
"""
