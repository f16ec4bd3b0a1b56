"""Each pane is a function from the desk and a size to a picture."""
