"""The pieces that the console's panes are drawn with.

A pane returns a `PaneContent` (in `pane_interface`): lines of Rich text, with a title and click
targets. `table`, `bars` and `text_fitting` help to build those lines, and the three `*_labels`
modules make requests, models and policies look alike in every view. `pane_canvas` has the only
Textual widget, which puts a `PaneContent` on the screen. `ascii_fallback` rewrites the result under
`--ascii`.
"""
