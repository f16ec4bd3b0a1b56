"""llama-server's native API. Its OpenAI-compatible routes are served by the `openai` package.

`routes.py` lists the routes, and handles those that need no model run, such as /tokenize and
/props. `completion.py` has /completion and /infill, `embedding.py` has /embedding, and `errors.py`
formats errors.
"""
