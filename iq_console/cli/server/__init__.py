"""The commands that start a server, talk to a running one, or check that one could start.

`serve` holds both `serve` and the default command, which opens the console. Their flags are in
`serve_options`, and those that `doctor` shares are in `model_options`. Before a start,
`first_run` offers a running Ollama and installs what is missing. `attach_stop_replay`, `restart`
and `status` reach a server through its control socket. `doctor` runs the checks in
`doctor_checks`, `doctor_model_checks` and `doctor_store_check`.
"""
