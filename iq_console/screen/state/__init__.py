"""Everything that the console shows, with no drawing.

`event_sources` reads events from a live server or a recording, and feeds them to the
`DashboardState` in `dashboard`. That uses `model_status` and `tenant_usage` for its figures by
model and by tenant. `what_if_runner` simulates the recent traffic under every policy. `ui_state`
holds the source together with the operator's own choices, and is what every pane is given.
"""
