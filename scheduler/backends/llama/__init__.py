"""llama.cpp through its low-level API. Importing a module here loads the library."""
