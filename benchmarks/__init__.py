"""The measurements behind the figures in the docs. Run one as `python -m benchmarks.FOLDER.NAME`.

`performance` measures speed, `scheduling` the quality of decisions, `resilience` the behaviour
under overload and faults, and `tools` the console and the reporting commands. `gpu`, `cluster`
and `upstreams` are run as packages. `harness` and `synthetic_models` hold what the benchmarks and
the tests share.
"""
