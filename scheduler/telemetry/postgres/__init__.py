"""Stores servers' event histories in PostgreSQL or TimescaleDB, for `--db`, `import` and reports.

`connection` connects, and applies the SQL files in `migrations`. `run_writer` inserts a run's
events and `run_reader` reads them back. `live_mirror` runs the writer for a server that is running.
"""
