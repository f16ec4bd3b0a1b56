"""Everything that the console shows, with no drawing.

`event_sources` reads events from a live server or a recording, and feeds them to the
`DashboardState` in `dashboard`. That uses `model_status`, `tenant_usage` and `upstream_readings`
for its figures by model, by tenant and by upstream. `server_limits` works out the slots and the KV
cache from it, and `policy_what_if_runner` simulates its recent traffic under every scheduling
policy. `ui_state` holds the event source together with the operator's selection, filter and sort,
and is what every pane is given.
"""
