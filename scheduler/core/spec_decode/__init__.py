"""Speculation: guessing an answer's next tokens, and choosing how many guesses a step checks."""
