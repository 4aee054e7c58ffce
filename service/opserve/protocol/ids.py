"""A workspace's id, which is `incarnation-nonce-signature`, and its owner's tag.

The incarnation identifies the run of the worker process that made it. The signature covers its
first owner, who can so be told that it was lost even where nothing records it.
"""

import functools
import hmac
import re
import secrets

from opserve.protocol.jobs import Identity

_FORM = re.compile("[0-9a-f]{12}-[0-9a-f]{16}-[0-9a-f]{32}")


@functools.lru_cache(maxsize=1024)
def owner_tag(owner: str, secret: bytes) -> str:
    """A team's id in workers and files. It hides `owner`, which may be a key's plain hash."""
    return hmac.digest(secret, owner.encode(), "sha256")[:16].hex()


def belongs_to(identity: Identity, owner: str) -> bool:
    """This needs no secret but the workspace's own, so it holds even if the pool's has changed."""
    return identity.owner == owner_tag(owner, bytes.fromhex(identity.secret))


def owned_by(identity: Identity, owner: str, name: str, secret: bytes) -> Identity:
    return identity._replace(owner=owner_tag(owner, secret), team=name, secret=secret.hex())


def _signed(stem: str, tag: str, secret: bytes) -> str:
    return f"{stem}-{hmac.digest(secret, f'{stem} {tag}'.encode(), 'sha256')[:16].hex()}"


def new_id(incarnation: str, tag: str, secret: bytes) -> str:
    return _signed(f"{incarnation}-{secrets.token_hex(8)}", tag, secret)


def signed_for(workspace_id: str, tag: str, secret: bytes) -> str:
    return _signed(workspace_id.rpartition("-")[0], tag, secret)


def is_well_formed(workspace_id: str) -> bool:
    return _FORM.fullmatch(workspace_id) is not None


def is_signed(workspace_id: str, tag: str, secret: bytes) -> bool:
    return hmac.compare_digest(workspace_id, signed_for(workspace_id, tag, secret))


def first_home(workspace_id: str) -> str:
    return workspace_id.partition("-")[0]
