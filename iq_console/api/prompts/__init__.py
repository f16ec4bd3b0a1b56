"""Makes tasks of what a request asks for, whichever protocol it came in."""
