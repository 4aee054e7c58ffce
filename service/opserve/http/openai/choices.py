"""One choice of a completion: its tokens as text, and as the JSON of a reply or of a chunk."""

from collections.abc import Sequence
from typing import Any

from opserve.protocol.generation import Finish, Token
from opserve.text.writing import StopFinder, TextWriter, Vocabulary

Json = dict[str, Any]


class Choice:
    """Gathers tokens until `take` gives them out: once for a reply, and often for a stream."""

    def __init__(
        self,
        index: int,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        *,
        gives_logprobs: bool,
        gives_ids: bool,
    ) -> None:
        self.index = index
        self.generated = 0
        self.finish: Finish = None
        self._vocabulary = vocabulary
        self._writer = TextWriter(vocabulary)
        self._stops = StopFinder(stops)
        self._gives_logprobs, self._gives_ids = gives_logprobs, gives_ids
        self._tokens: list[Token] = []
        self._text: list[str] = []

    @property
    def has_news(self) -> bool:
        gives_tokens = self._gives_logprobs or self._gives_ids
        return bool(self.finish or any(self._text) or (gives_tokens and self._tokens))

    def add(self, token: Token) -> None:
        self._tokens.append(token)
        if token.is_prompt:
            return
        self.generated += 1
        if token.finish != "stop":  # an end-of-text token has no text, even if it is not special
            self._write(self._writer.add(token.id))
        if token.finish:
            self.end(token.finish)

    def end(self, finish: Finish) -> None:
        if not self.finish:
            self._write(self._writer.rest())
        if not self.finish:
            self._text.append(self._stops.rest())
            self.finish = finish

    def _write(self, text: str) -> None:
        self._text.append(self._stops.add(text))
        if self._stops.has_found:
            self.finish = "stop"

    def take(self, *, is_chunk: bool) -> Json:
        tokens, text, self._tokens, self._text = self._tokens, "".join(self._text), [], []
        logprobs = self._logprobs(tokens) if self._gives_logprobs else None
        taken = {"index": self.index, **self._holding(text, is_chunk=is_chunk)}
        taken |= {"logprobs": logprobs, "finish_reason": self.finish}
        if self._gives_ids:
            taken["token_ids"] = [token.id for token in tokens if not token.is_prompt]
        return taken

    def _holding(self, text: str, *, is_chunk: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        raise NotImplementedError


class ChatChoice(Choice):
    _has_sent_role = False

    def _holding(self, text: str, *, is_chunk: bool) -> Json:
        # A client joins the strings of all deltas, the role too.
        role = {} if self._has_sent_role else {"role": "assistant"}
        self._has_sent_role = True
        return {"delta" if is_chunk else "message": {**role, "content": text}}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            name, spelling = self._vocabulary.spell(token)
            return {"token": name, "logprob": logprob, "bytes": spelling}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.top]}
            for token in tokens
        ]
        return {"content": content}


class TextChoice(Choice):
    def follow(self, prompt: Sequence[int], text: str, *, echoes: bool) -> None:
        self._writer = TextWriter(self._vocabulary, prompt)
        self._text = [text] if echoes else []
        self._is_at_start = echoes
        # The place of each token in the prompt and the completion together.
        self._placer = TextWriter(self._vocabulary, () if echoes else prompt)
        self._place, self._prompt = 0, text

    def _holding(self, text: str, *, is_chunk: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        spell, places = self._vocabulary.spell, []
        for token in tokens:
            if not token.is_prompt:  # a tokenizer may have dropped some of the prompt's text
                self._place = max(self._place, len(self._prompt))
            places.append(self._place)
            self._place += len(self._placer.add(token.id))
            # A special token has no text, unless the prompt spelled it out.
            name = spell(token.id).name
            if self._place == places[-1] and self._prompt.startswith(name, self._place):
                self._place += len(name)
        logprobs: list[float | None] = [token.logprob for token in tokens]
        top: list[Json | None] = [
            {spell(each).name: value for each, value in (*token.top, (token.id, token.logprob))}
            for token in tokens
        ]
        if tokens and self._is_at_start:  # nothing predicts a prompt's first token
            logprobs[0], top[0], self._is_at_start = None, None, False
        names = [spell(token.id).name for token in tokens]
        return {
            "tokens": names,
            "token_logprobs": logprobs,
            "top_logprobs": top,
            "text_offset": places,
        }
