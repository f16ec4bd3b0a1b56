"""The operator's TOML config file.

`config_file.py` defines the file's settings and parses it. `error_messages.py` explains a mistake
in it. Reloading the file while the server runs is done in `iq_console/server`.
"""
