"""The commands that read past runs: `explain`, `usage`, `report` and `import`.

`archive_options` has what they share: the period that `--since` and `--until` give, and the choice
between a folder of recordings and PostgreSQL. The figures come from `workloads.analysis`.
"""
