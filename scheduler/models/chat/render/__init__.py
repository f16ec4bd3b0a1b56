"""Renders a conversation as a prompt, through the model's own Jinja chat template.

`normalize_messages` turns a request's messages into turns. `prompt_renderer` probes which
`template_workarounds` the template needs for those turns, applies them, and runs the template in
the sandbox of `jinja_template`.
"""
