"""The console's panes, with a module for each view or group of related panes.

A pane is a function `draw_*(ui, width, height)` that returns a `PaneContent`. A function `*_rows`
beside it tells `iq_console.screen.layout` how many rows it wants. A function `listed_*` returns a
table's rows in the order drawn, which the arrow keys also use to move the selection.
"""
