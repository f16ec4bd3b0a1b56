"""The pieces that the console's panes are drawn with.

A pane returns a `PaneContent` (in `pane_content`): lines of Rich text, with a title and click
targets. `table`, `bars` and `text_fitting` help to build those lines, and the three `*_labels`
modules make requests, models and policies look alike in every view. `canvas` is the only Textual
widget: it puts a `PaneContent` on the screen. `ascii_filter` rewrites the result under `--ascii`.
"""
