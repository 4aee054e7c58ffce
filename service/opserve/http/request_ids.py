import random
import re

_SANE = re.compile(rb"[A-Za-z0-9._:+/=@-]{1,128}")


def new_request_id() -> str:
    return f"{random.getrandbits(128):032x}"  # it needs to be distinct, not secret


def request_id_from(header: bytes | None) -> str:
    return header.decode() if header and _SANE.fullmatch(header) else new_request_id()
