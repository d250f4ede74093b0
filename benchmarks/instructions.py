"""Chat instructions, each with a programmatic check of a free answer."""

import re

_FRENCH = re.compile(r"\b(le|la|les|des|du|de|est|et|une?|pour|vous|que|dans|je|pas|sur|avec)\b")
_ENGLISH = re.compile(r"\b(the|is|and|of|to|you|that|in|for|with|are)\b")


def is_french(answer: str) -> bool:
    return len(_FRENCH.findall(answer.lower())) > max(1, 2 * len(_ENGLISH.findall(answer.lower())))


def is_poem(answer: str) -> bool:
    lines = [line.strip() for line in answer.splitlines() if line.strip()]
    return sum(bool(re.fullmatch(r"\"?[A-Za-z][^:=|]{12,70}", line)) for line in lines) >= 3


CHAT = {
    "letter": (
        'Write your answer as a letter that begins with "Dear friend,".',
        re.compile(r'\A\s*"?Dear friend', re.I).match,
    ),
    "json": ("Format your answer as JSON.", re.compile(r'\A\s*(```(json)?\s*)?[\[{]\s*[{"]').match),
    "python": ("Write the answer as Python code in a code block.", re.compile(r"```python").search),
    "french": ("Write your entire answer in French.", is_french),
    "poem": ("Write a poem about this.", is_poem),
}
