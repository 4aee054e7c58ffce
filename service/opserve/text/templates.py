"""Render conversations through a folder's chat template, in a process that can be ended."""

import asyncio
import contextlib
import json
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opserve.pool.process import child_environment
from opserve.problems import ProblemError, invalid
from opserve.text.tokenizer import MOST_CHARACTERS, TextTokenizer
from opserve.turns import Turns
from opserve_kernels.errors import quote

SECONDS = 2  # of CPU time, for one conversation
MOST_MESSAGES = 4096
_MOST_DEPTH = 64  # of a message, since writing it out is recursive
_LONGEST_LINE = 16 * MOST_CHARACTERS  # JSON spells a character in at most 12 bytes
_SAMPLE = [{"role": role, "content": "Hello."} for role in ("user", "assistant", "user")]

Conversation = Sequence[Mapping[str, Any]]


class Rendered(NamedTuple):
    text: str
    spans: list[list[int]] | None = None  # of the assistant's characters, if they were wanted


def characters_in(subject: str, messages: object) -> int:
    """Check a conversation's form, and count its text."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MOST_MESSAGES:
        raise invalid(f"{subject}: expected a list of 1 to {MOST_MESSAGES} messages")
    count = 0
    for index, message in enumerate(messages):
        for field in ("role", "content"):
            if not isinstance(value := isinstance(message, dict) and message.get(field), str):
                got = quote(sorted(message)) if isinstance(message, dict) else "no object"
                raise invalid(f"{subject}[{index}]: expected a string as its {field}, got {got}")
            count += len(value)
        if len(message) > 2:  # such as tool calls, which a template may show
            if _is_deeper(message, _MOST_DEPTH):
                raise invalid(
                    f"{subject}[{index}]: expected at most {_MOST_DEPTH} levels of nesting"
                )
            count += len(str([v for name, v in message.items() if name not in ("role", "content")]))
    if count > MOST_CHARACTERS:
        raise _too_long(subject, count)
    return count


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in items)


def _too_long(subject: str, count: int) -> ProblemError:
    expected = f"expected at most {MOST_CHARACTERS} characters"
    return ProblemError("too_large", f"{subject}: {expected}, got {count}")


class Renderers:
    """Each API key has a process of its own, so that a slow template delays no other key."""

    def __init__(self) -> None:
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._turns = Turns()

    async def render(
        self,
        owner: str,
        tokenizer: TextTokenizer,
        messages: Conversation,
        subject: str,
        *,
        add_generation_prompt: bool,
        wants_spans: bool,
    ) -> Rendered:
        if tokenizer.template is None:
            raise invalid("messages: this model's folder has no chat template; send text")
        order = {
            "template": tokenizer.template,
            "variables": tokenizer.special,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
            "special": tokenizer.special_texts if wants_spans else None,
        }
        answer = await self._ask(owner, order)
        if "long" in answer:
            raise _too_long(f"{subject}, once in the chat template", answer["long"])
        if "text" not in answer:
            cause = answer.get("broken") or answer["refused"]
            raise invalid(f"{subject}: the model's chat template {cause}")
        return Rendered(**answer)

    async def check(self, owner: str, template: str, variables: Mapping[str, str]) -> None:
        """Refuse a template that cannot work. One that only refuses the sample may want others."""
        order = {"template": template, "variables": variables, "messages": _SAMPLE, "special": None}
        answer = await self._ask(owner, order | {"add_generation_prompt": True})
        if "long" in answer:
            raise invalid(f"chat_template: it makes {answer['long']} characters of three words")
        if "broken" in answer:
            raise invalid(f"chat_template: it {answer['broken']}")

    async def close(self) -> None:
        while self._processes:
            await self._processes.popitem()[1].communicate(b"")  # the end of its input ends it

    async def _ask(self, owner: str, order: dict[str, Any]) -> dict[str, Any]:
        limits = {"seconds": SECONDS, "most_characters": MOST_CHARACTERS}
        line = json.dumps(order | limits).encode() + b"\n"
        async with self._turns.alone(owner):
            # A process that has waited may have ended meanwhile, so a new one gets a second try.
            for is_new in (False, True)[owner not in self._processes :]:
                process = await _start() if is_new else self._processes.pop(owner)
                if reply := await _exchange(process, line):
                    self._processes[owner] = process
                    answer: dict[str, Any] = json.loads(reply)
                    return answer
                if await process.wait() == -signal.SIGPROF:
                    return {"broken": f"did not end within {SECONDS} s"}
        return {"broken": "ended the process that was rendering it"}


async def _start() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "opserve.text.template_process"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,  # a traceback could quote a prompt
        limit=_LONGEST_LINE,
        env=child_environment(),
        start_new_session=True,
    )


async def _exchange(process: asyncio.subprocess.Process, line: bytes) -> bytes:
    """The reply, or nothing if the process has ended."""
    assert process.stdin
    assert process.stdout
    if process.stdin.is_closing():
        return b""
    try:
        process.stdin.write(line)
        reply = await process.stdout.readline()
    except BaseException:  # its reply would be taken for the next caller's
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        raise
    return reply if reply.endswith(b"\n") else b""
