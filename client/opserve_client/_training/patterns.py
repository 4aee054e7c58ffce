"""Choose weights by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from opserve_client._errors import invalid
from opserve_client._training.survey import Float
from opserve_client.wire.message import quote

Names = str | Iterable[str]


class Patterns:
    """A list of names or shell-style patterns, which one argument gave."""

    def __init__(self, argument: str, given: Names) -> None:
        self._argument = argument
        self._patterns = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if wrong := [pattern for pattern in self._patterns if not isinstance(pattern, str)]:
            raise invalid(f"{argument}: expected names or patterns, got {quote(wrong[0])}")

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def matching(self, floats: Sequence[Float], candidates: str) -> set[str]:
        """The names of all the floats that match."""
        return {f.name for p in self._patterns for f in self._matches(p, floats, candidates)}

    def picking(self, floats: Sequence[Float], candidates: str) -> set[str]:
        """The names of the floats to train.

        A pattern that matches a parameter picks only parameters, so that "encoder.*" leaves the
        encoder's masks alone. An op's single numbers are picked only by their exact names.
        """
        picked: set[str] = set()
        for pattern in self._patterns:
            matches = self._matches(pattern, floats, candidates)
            named = [f for f in matches if pattern in f.spellings]
            arrays = [f for f in matches if (f.shape or not f.op) and not f.is_statistic]
            chosen = named or [f for f in matches if f.is_parameter] or arrays
            if refused := [f for f in chosen or matches if f.is_statistic]:
                raise invalid(
                    f"{self._argument}: {quote(refused[0].name)} is a batch norm's running "
                    "statistic, which takes no gradient; a model that was exported in training "
                    "mode updates it from each batch"
                )
            if not chosen:
                raise invalid(
                    f"{self._argument}: expected the exact name of a single number, such as "
                    f"{quote(matches[0].name)}, got {quote(pattern)}"
                )
            picked.update(f.name for f in chosen)
        return picked

    def _matches(self, pattern: str, floats: Sequence[Float], candidates: str) -> list[Float]:
        """Refuse a pattern that matches nothing, since a typo would train the wrong weights."""
        matches = [
            f
            for f in floats
            if pattern in f.spellings or any(fnmatchcase(each, pattern) for each in f.spellings)
        ]
        if not matches:
            raise invalid(
                f"{self._argument}: expected a name or pattern of {candidates}, "
                f"{quote([f.spellings[0] for f in floats])}, got {quote(pattern)}"
            )
        return matches
