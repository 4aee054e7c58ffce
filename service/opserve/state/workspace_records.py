"""What the state folder records of a workspace."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat

from opserve.protocol import ids
from opserve.protocol.jobs import Identity

NO_HOME = ""  # of a workspace that left its worker for being idle
_FIRST_DEFAULT_TTL = 3600


class WorkspaceSnapshot(BaseModel):
    """One version of a workspace, in a file."""

    version: NonNegativeInt
    last_request_id: str | None
    file: Annotated[str, Field(pattern=r"^[0-9a-f]+\.safetensors$")]
    crc32: int
    bytes: NonNegativeInt  # of the tensors


class WorkspaceRecord(BaseModel):
    id: str
    owner: str
    team: str
    ttl: PositiveFloat
    expires: bool | None = None  # 0.3.0 did not record it
    secret: str
    signed: str | None = None  # the id as signed for its present owner; 0.3.0 had no other
    device: str
    home: str
    checkpoint: WorkspaceSnapshot | None = None
    is_clean: bool = False  # the checkpoint is from a clean stop, so no later change was lost
    parked: WorkspaceSnapshot | None = None  # its last version, while it is on disk for being idle

    @classmethod
    def of(cls, identity: Identity, device: str, home: str) -> Self:
        signed = ids.signed_for(identity.id, identity.owner, bytes.fromhex(identity.secret))
        return cls(**identity._asdict(), signed=signed, device=device, home=home)

    def given_to(self, identity: Identity) -> Self:
        saved = {"checkpoint": self.checkpoint, "is_clean": self.is_clean, "parked": self.parked}
        return self.of(identity, self.device, self.home).model_copy(update=saved)

    @property
    def identity(self) -> Identity:
        # An hour in a record of 0.3.0 may have been the default, so it must lose nothing.
        expires = self.ttl != _FIRST_DEFAULT_TTL if self.expires is None else self.expires
        return Identity(self.id, self.owner, self.team, self.ttl, self.secret, expires)

    @property
    def is_sound(self) -> bool:
        signed = ids.signed_for(self.id, self.owner, bytes.fromhex(self.secret))
        return signed == (self.signed or self.id) and bool(self.checkpoint or not self.is_clean)

    @property
    def latest(self) -> WorkspaceSnapshot | None:
        """Its last version, if that was saved. A request then brings it back, with no restore."""
        return self.checkpoint if self.is_clean else self.parked

    @property
    def has_expired(self) -> bool:
        return self.home == NO_HOME and self.identity.expires

    @property
    def files(self) -> set[str]:
        return {snapshot.file for snapshot in (self.checkpoint, self.parked) if snapshot}
