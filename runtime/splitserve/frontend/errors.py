"""Why a request gets no answer."""

from splitserve.protocol.messages import Finish

RETRY_AFTER_S = 1


class RequestError(Exception):
    """Has the HTTP status that stands for it, and the field at fault if there is one."""

    def __init__(self, status_code: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.field = field

    @property
    def headers(self) -> dict[str, str]:
        return {"retry-after": str(RETRY_AFTER_S)} if self.status_code == 503 else {}


class BadRequestError(RequestError, ValueError):
    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(400, f"{field}: {problem}" if field else problem, field)


class UnavailableError(RequestError, RuntimeError):
    """The request is sound, and may succeed later or elsewhere."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message)


class RefusedByEngineError(RequestError, RuntimeError):
    """An engine has not done what a control route asked of it."""


def error_of(finish: Finish) -> RequestError:
    message = finish.message or "the engine gave no reason"
    return UnavailableError(message) if (finish.status_code or 500) >= 500 else BadRequestError(None, message)
