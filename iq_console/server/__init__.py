"""Assembles a running server from the scheduler and the API, and lets an operator control it.

`lifecycle` holds the `Server` and its control loop. Its `parts` start from `options` once
`startup_checks` pass, and it records its run in the `event_stores`. `models_to_serve` works out
which models those options name, and `ollama_store_models` adds those of Ollama's store.
`upstreams_to_serve` adds the upstreams' models, whose lists the `upstream_watcher` keeps.

The `operator_command_types` come from a console in the same process or through the
`control_socket`, and `operator_command_handler` carries them out. `lock_and_socket_watchdog` keeps
that socket and the `state_dir_lock` in place, and `saved_operator_choices` keeps the policy and the
held tenants across restarts. `config_reload` applies edits of the config file, such as those that
`api_key_editing` makes, and `tls_monitor` picks up a renewed certificate. `access_metrics` gives
Prometheus the budgets and the certificate's expiry.

`parent_process/` starts the server again after a crash, and `restart/` hands it over to a new one.
"""
