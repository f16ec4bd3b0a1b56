"""The parts of InferQueue that people and programs use: the commands, the console and the API.

`cli/` parses a command. To serve, it has `server/` put together the scheduler, the HTTP API in
`api/` and the settings from `config/`. `screen/` is the console, a terminal dashboard. `reports/`
formats the figures that both the commands and the console show.
"""

__all__: list[str] = []
