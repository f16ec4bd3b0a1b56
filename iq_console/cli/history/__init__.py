"""The commands that read past runs of the server: `explain`, `usage`, `report` and `import`.

`period_and_source_options` has what they share: the period that `--since` and `--until` give, and
the choice between a folder of recordings and PostgreSQL. The figures come from
`workloads.analysis`.
"""
