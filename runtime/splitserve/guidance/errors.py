"""Why a request gets no guide."""


class GuideError(Exception):
    """The message leaves out the request's field, which whoever catches this knows."""

    def __init__(self, message: str, status_code: int = 400) -> None:
        super().__init__(message)
        self.status_code = status_code
