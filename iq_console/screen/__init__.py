"""The terminal console, a Textual app that shows a live server or a recording.

`state` folds the server's events into the figures to show. `header`, `footer` and the functions in
`panes` draw those figures with the pieces in `widgets`, and `layout` places the panes of each view
(tab). `key_bindings` declares what each key does, which is often to open one of the `dialogs`.
`app` ties these together: it takes in events and key presses, and repaints.
"""
