"""Errors that a client receives, in OpenAI's format."""

from typing import Any

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "server_error"}
DEFAULT_ERROR_TYPE = "invalid_request_error"


class ApiError(Exception):
    """A failure with an HTTP status. `param` names the request's field at fault, and `code` is for programs to read."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        """Return the JSON body of the response."""
        error_type = ERROR_TYPES.get(self.status, DEFAULT_ERROR_TYPE)
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}
