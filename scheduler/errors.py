"""Errors that a person can act on."""


class InferQueueError(Exception):
    """Bad input or a bad environment. The message names the cause and the fix."""


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, InferQueueError) else f"{type(error).__name__}: {error}"


class RequestError(InferQueueError):
    """A request that cannot be served as it was sent."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextLengthError(RequestError):
    """Clients know it by its wording, and then shorten their chat."""

    def __init__(self, tokens: int, context: int, param: str, exact: bool = True) -> None:
        super().__init__(
            f"The prompt has {'' if exact else 'about '}{tokens} tokens, which exceeds the context "
            f"window. This model's maximum context length is {context} tokens. "
            "Shorten the prompt, or raise --kv-tokens if the model allows more.",
            param,
            "context_length_exceeded",
        )
        self.tokens = tokens
        self.context = context


class ModelError(RequestError):
    """The model that a request names cannot serve it."""

    def __init__(self, message: str, status: int, code: str = "model_not_found") -> None:
        super().__init__(message, "model", code)
        self.status = status

    @classmethod
    def not_ready(cls, name: str, failed: bool) -> "ModelError":
        if failed:
            message = f"The model {name} cannot be loaded. The server's log has the cause."
            return cls(message, 500, "model_failed")
        return cls(f"The model {name} is being changed.", 503, "loading")
