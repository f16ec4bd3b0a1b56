"""What the operator's keys do.

`registry` declares every action once, using the types in `action`. Key handling, the footer, the
help page and the palette are all derived from that table. The functions that it names are in
`server_actions` and `traffic_actions`, which send commands to a live server, and in `view_actions`
and `replay_actions`, which change only what is shown.
"""
