"""Errors that a person can act on."""


class InferQueueError(Exception):
    """Bad input or a bad environment. The message names the cause and the fix."""


class RequestError(InferQueueError):
    """A request that cannot be served as it was sent."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
