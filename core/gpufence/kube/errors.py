"""Apart from the client, so that catching the error does not load it."""

from collections.abc import Mapping


class ApiError(Exception):
    """A request that failed. `status` is 0 if there was no answer."""

    def __init__(self, status: int, message: str, *, path: str = "", headers: Mapping[str, str] = {}) -> None:
        super().__init__(message)
        self.path = path
        self.headers = headers
        self.status = status
