"""The pure core: facts go in, plans and events come out. It does no I/O and reads no clock."""
