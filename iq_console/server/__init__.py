"""Assembles a running server from the scheduler and the API, and lets an operator control it.

`lifecycle` holds the `Server`, which starts from `options` once `startup_checks` pass.
`model_specs` works out which models those options name. The operator's `commands` come from a
console in the same process or through the `control_socket`, and `command_handler` carries them out.
`state_dir` keeps that socket and the `state_lock` in place, and `saved_choices` keeps the
operator's choices across restarts. `config_reload` applies edits of the config file, such as those
that `api_key_editing` makes. `terminal_detach` lets the process outlive its terminal.
"""
