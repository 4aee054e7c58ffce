"""The opserve SDK. Only the names in `__all__` are public."""

from opserve_client._clients import AsyncClient, Client
from opserve_client._errors import (
    AccessError,
    ConnectionFailedError,
    InvalidRequestError,
    MissingTensorError,
    OpserveError,
    UnavailableError,
    VersionConflictError,
    WorkspaceGoneError,
)
from opserve_client._graph import Graph
from opserve_client._types import Attr, Reply, Value
from opserve_client._workspaces import AsyncWorkspace, Workspace

__all__ = [
    "AccessError",
    "AsyncClient",
    "AsyncWorkspace",
    "Attr",
    "Client",
    "ConnectionFailedError",
    "Graph",
    "InvalidRequestError",
    "MissingTensorError",
    "OpserveError",
    "Reply",
    "UnavailableError",
    "Value",
    "VersionConflictError",
    "Workspace",
    "WorkspaceGoneError",
]
