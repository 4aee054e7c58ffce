"""A workspace's id, which is `incarnation-nonce-signature`.

The incarnation identifies the run of the worker process that made it. The signature covers the
owner, so to any other team the id was never issued, and no table of ids is needed.
"""

import functools
import hmac
import re
import secrets

_FORM = re.compile("[0-9a-f]{12}-[0-9a-f]{16}-[0-9a-f]{32}")


@functools.lru_cache(maxsize=1024)
def owner_tag(owner: str, secret: bytes) -> str:
    """A team's id in workers and files. It hides `owner`, which may be a key's plain hash."""
    return hmac.digest(secret, owner.encode(), "sha256")[:16].hex()


def _signed(stem: str, tag: str, secret: bytes) -> str:
    return f"{stem}-{hmac.digest(secret, f'{stem} {tag}'.encode(), 'sha256')[:16].hex()}"


def new_id(incarnation: str, tag: str, secret: bytes) -> str:
    return _signed(f"{incarnation}-{secrets.token_hex(8)}", tag, secret)


def is_well_formed(workspace_id: str) -> bool:
    return _FORM.fullmatch(workspace_id) is not None


def is_signed(workspace_id: str, tag: str, secret: bytes) -> bool:
    if not is_well_formed(workspace_id):
        return False
    return hmac.compare_digest(workspace_id, _signed(workspace_id.rpartition("-")[0], tag, secret))


def first_home(workspace_id: str) -> str:
    return workspace_id.partition("-")[0]
