"""Interprets the JSON Schemas that clients send for tools and for structured output.

`resolver` says which types a schema allows at each place, and `value_coercion` converts the text
that a model wrote to one of those types. `simplify` rewrites a schema for a grammar or a chat
template that supports only a part of JSON Schema.
"""
