"""Errors that a person can act on."""


class InferQueueError(Exception):
    """Bad input or a bad environment. The message names the cause and the fix."""


class RequestError(InferQueueError):
    """A request that cannot be served as it was sent."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextError(RequestError):
    """Clients know it by its wording, and then shorten their chat."""

    def __init__(self, tokens: int, context: int, param: str, exact: bool = True) -> None:
        super().__init__(
            f"The prompt has {'' if exact else 'about '}{tokens} tokens, which exceeds the context "
            f"window. This model's maximum context length is {context} tokens. "
            "Shorten the prompt, or raise --kv-tokens if the model allows more.",
            param,
            "context_length_exceeded",
        )
        self.tokens, self.context = tokens, context
