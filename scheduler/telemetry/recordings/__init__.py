"""Recordings: a run's events as JSON lines, in one file or in numbered parts.

`recorder` writes them. There are three readers: `sequential_reader` reads a whole run and reports
any damage, `seekable_reader` jumps to any time for `replay`, and `run_archive` searches many runs
by date or by request.
"""
