"""Decides which request paths may go to an upstream.

Servers disagree on what an unusual path means, so an ambiguous one is refused, not normalised.
An allowed path is forwarded byte for byte.
"""

import re
import unicodedata
from collections.abc import Iterable
from urllib.parse import unquote

_PATH = re.compile(r"/(?:[A-Za-z0-9._~!$&'()*+,=:@/\[\]|^{}-]|%[0-9A-Fa-f]{2})*")
_ENCODED_SLASH = re.compile("%2[Ff]")
_STRUCTURE = re.compile(r"[/\\;?#\x00-\x1f\x7f]|%[0-9A-Fa-f]{2}|%[uU][0-9A-Fa-f]{4}")


def check_path(path: str, *, encoded_slashes: bool = False) -> str:
    """Returns the path, or raises ValueError.

    With `encoded_slashes`, "%2F" is allowed wherever "/" would be.
    """
    if encoded_slashes:
        check_path(_ENCODED_SLASH.sub("/", path))
        return path
    if _ENCODED_SLASH.search(path):
        raise ValueError(
            'a path may not hold an encoded "/", unless the upstream has allow_encoded_slashes'
        )
    if not _PATH.fullmatch(path):
        raise ValueError('a path starts with "/" and holds only URL characters, without ";"')
    if "//" in path:
        raise ValueError("a path may not hold an empty segment")
    for segment in filter(None, path.split("/")):
        try:
            # Some servers fold full-width dots and slashes, and Windows drops trailing spaces.
            meaning = unicodedata.normalize("NFKC", unquote(segment, errors="strict"))
        except UnicodeDecodeError:
            raise ValueError("a path's escapes must be UTF-8") from None
        if not meaning.strip(". "):
            raise ValueError("a path may not hold a dot segment")
        if _STRUCTURE.search(meaning):
            raise ValueError("a path may not hold an encoded separator, escape or control code")
    return path


def check_pattern(pattern: str) -> str:
    segments = check_path(pattern or "/").removesuffix("/**").split("/")
    if any("*" in segment and segment != "*" for segment in segments):
        raise ValueError('"*" must be a whole segment, and "**" the whole last one')
    for segment in segments:
        if re.fullmatch(r"\{.*\}|:\w+", segment):
            raise ValueError(f'"{segment}" would match only itself: write "*" for any one segment')
    return pattern


def path_allowed(path: str, patterns: Iterable[str]) -> bool:
    """In a pattern, a segment "*" is any one segment, and a final "**" is any number of them."""
    given = [unquote(segment) for segment in path.split("/")]
    for pattern in patterns:
        wanted, compared = pattern.split("/"), given
        if wanted[-1] == "**":
            wanted.pop()
            compared = given[: len(wanted)]
        if len(wanted) == len(compared) and all(
            bool(segment) if rule == "*" else segment == unquote(rule)
            for rule, segment in zip(wanted, compared, strict=True)
        ):
            return True
    return False
