"""The console's keyboard shortcuts.

`registry` declares every action once, using `action_types`. Key handling, the footer, the help page
and the command palette are all derived from that table. The functions that it names are in
`server_actions` and `inject_traffic_actions`, which send commands to a live server, and in
`view_actions` and `replay_actions`, which change only what is shown.
"""
