"""Failures as callers see them: RFC 9457 problem details with a stable code."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

STATUSES = {
    "malformed_body": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "forbidden_origin": 403,
    "unknown_op": 404,
    "unknown_workspace": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "slow_client": 408,
    "name_taken": 409,
    "has_checkpoint": 409,
    "version_conflict": 409,
    "workspace_lost": 410,
    "too_large": 413,
    "unsupported_media_type": 415,
    "invalid_request": 422,
    "not_a_number": 422,
    "overloaded": 429,
    "internal": 500,
    "not_durable": 500,
    "unavailable": 503,
    "deadline_exceeded": 504,
    "out_of_memory": 507,
}
MEDIA_TYPE = "application/problem+json"


class ProblemError(Exception):
    def __init__(
        self,
        code: str,
        detail: str,
        members: Mapping[str, Any] | None = None,
        *,
        status: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.members = dict(members or {})
        self.status = status or STATUSES[code]
        self.headers = dict(headers or {})
        if self.status in (429, 503):
            self.headers["Retry-After"] = "1"

    def document(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "title": HTTPStatus(self.status).phrase,
            "code": self.code,
            "detail": self.detail.encode(errors="replace").decode(),
            **self.members,
        }


def invalid(detail: str) -> ProblemError:
    return ProblemError("invalid_request", detail)


def too_large(
    subject: str, limit: int | float, unit: str, setting: str, got: object
) -> ProblemError:
    expected = f"expected at most {limit:.0f} {unit} (--{setting})"
    return ProblemError("too_large", f"{subject}: {expected}, got {got}")


class CommandError(Exception):
    """A command cannot do what it was asked. The message is one line for its user."""


class StartError(Exception):
    """The service cannot start. The message says why, in one line."""


class UnsavedError(Exception):
    """A stop could not save everything. The message says what, in one line."""
