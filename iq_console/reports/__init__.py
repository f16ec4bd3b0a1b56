"""Words, tables, plots and files in which figures are shown."""
