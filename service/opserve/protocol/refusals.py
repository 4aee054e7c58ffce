"""Refusals to use a workspace, which a worker or, for one on disk, a front end gives."""

from opserve.problems import ProblemError
from opserve.protocol.jobs import Visit


def unknown_workspace() -> ProblemError:
    return ProblemError(
        "unknown_workspace",
        "workspace: expected the id of a workspace of this API key, got one that was never made "
        "here, was deleted or has expired",
    )


def has_checkpoint(version: int) -> ProblemError:
    detail = f"unless_checkpoint: the workspace has a checkpoint of version {version}, so it stays"
    return ProblemError("has_checkpoint", detail, {"checkpoint_version": version})


def version_conflict(version: int, last_request_id: str | None, detail: str) -> ProblemError:
    members = {"version": version, "last_request_id": last_request_id}
    return ProblemError("version_conflict", detail, members)


def check_version(visit: Visit, version: int, last_request_id: str | None) -> None:
    if visit.if_version not in (None, version):
        detail = f"if_version: the workspace is at version {version}, got {visit.if_version}"
        raise version_conflict(version, last_request_id, detail)
