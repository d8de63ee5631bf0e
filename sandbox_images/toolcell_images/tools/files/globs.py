"""Glob patterns, matched one folder at a time, so a walk skips folders that cannot match."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from toolcell_tool import ToolError

MAX_ALTERNATIVES = 256

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
# Other dialects' syntax, which would match nothing here and so pass for "no such files".
_UNSUPPORTED = {
    r"\\": 'Separate folders with "/", and write [*] for a literal *. It is not a regex.',
    r"^~?/|(^|/)\.\.(/|$)": "It is matched inside path, so give the folder as path.",
    r"^!|[@+!]\(|\||[,;]\s*\*": 'It has no negation or lists. For either of two, write "*.{a,b}".',
    r"^\^|\$$": 'It is a glob such as "*.md", not a regex.',
    r"[^/]\*\*|\*\*[^/]": '"**" must stand alone between slashes, as in "**/*.md".',
    r"\[:\w+:\]|\{\w+\.\.\w+\}": 'Write a range of characters as "[0-9]".',
    r"\{[^}]*$|\[[^\]]*$": 'A bracket is not closed. Write "[[]" for a literal "[".',
}


@dataclass(frozen=True, eq=False)
class _Step:
    """One segment of a pattern, linked to the next."""

    matches: Callable[[str], object] | None
    """None for "**"."""
    following: "_Step | None"
    folders_only: bool


class Glob:
    """What is left of a pattern for the entries of one folder."""

    def __init__(self, steps: set[_Step]) -> None:
        # "**" also stands for no folder at all.
        self._steps = steps | {s.following for s in steps if not s.matches and s.following}

    @classmethod
    def parse(cls, pattern: str, *, recursive: bool) -> "Glob":
        """With `recursive`, a pattern that names no folder is looked for at every depth."""
        steps = set()
        for text in _alternatives(pattern):
            for syntax, advice in _UNSUPPORTED.items():
                if re.search(syntax, text.replace("[[]", "_")):
                    raise ToolError(f"The pattern {pattern!r} is not supported. {advice}")
            segments = [segment for segment in text.split("/") if segment not in ("", ".")] or ["*"]
            if recursive and "/" not in text.rstrip("/"):
                segments.insert(0, "**")
            step = None
            for segment in reversed(segments):
                if segment != "**" or step is None or step.matches:
                    step = _Step(_matcher(segment), step, text.endswith("/"))
            assert step is not None
            steps.add(step)
        return cls(steps)

    def selects(self, name: str, *, is_folder: bool) -> bool:
        name = fold(name)
        for step in self._steps:
            last = not step.following and (is_folder or not step.folders_only)
            if last and (not step.matches or step.matches(name)):
                return True
        return False

    def inside(self, name: str, *, is_link: bool) -> "Glob | None":
        """The glob for a folder's entries, or None if none can match. "**" follows no link."""
        name = fold(name)
        steps = {s.following for s in self._steps if s.following and s.matches and s.matches(name)}
        steps |= {s for s in self._steps if not s.matches and not is_link}
        return Glob(steps) if steps else None


def fold(name: str) -> str:
    """Ignores letter case, and whether an accent is a character of its own, as macOS saves it."""
    return unicodedata.normalize("NFC", name).lower()


def _alternatives(pattern: str) -> list[str]:
    done, waiting = [], [pattern]
    while waiting:
        text = waiting.pop()
        if braces := _BRACES.search(text):
            before, after = text[: braces.start()], text[braces.end() :]
            waiting += [before + choice.strip() + after for choice in braces[1].split(",")]
        else:
            done.append(re.sub(r"\{([^{}.]+)\}$", r"\1", text))  # "*.{md}" is a list of one
        if len(done) + len(waiting) > MAX_ALTERNATIVES:
            raise ToolError(f"The pattern has more than {MAX_ALTERNATIVES} alternatives.")
    return done


def _matcher(segment: str) -> Callable[[str], object] | None:
    if segment == "**":
        return None
    segment = fold(segment)
    wildcards = fnmatch.translate(segment.replace("[^", "[!"))
    # The name itself matches too, as for a file that is really called "[id].tsx".
    return re.compile(rf"{wildcards}|{re.escape(segment)}\Z").match
