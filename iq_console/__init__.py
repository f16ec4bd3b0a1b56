"""What people and programs touch: the command line, the console and the HTTP API."""

__all__: list[str] = []
