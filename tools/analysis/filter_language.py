"""The language that picks episodes, as in `return > 100 and tags.run == "a"`. It is parsed, never run as Python.

either      = both {"or" both}
both        = negation {"and" negation}
negation    = {"not"} ("(" either ")" | comparison)
comparison  = operand {("==" | "!=" | "<" | "<=" | ">" | ">=" | "in" | "not in") operand}
operand     = field | constant | "[" item {"," item} "]" | "packed" "(" text ")"
item        = constant | whole ".." whole
"""

import base64
import logging
import math
import operator
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate, chain
from typing import Any, NamedTuple, NoReturn

from replaystore.store.episodes import EpisodeInfo, check_fit
from replaystore.store.errors import InvalidError
from replaystore.store.hints import nearest

MAX_CHARACTERS = 200_000
MAX_NESTING = 50
MAX_LISTED = 2_000_000  # numbers that the ranges and packed lists of one filter stand for
ENDINGS = ("terminated", "truncated", "interrupted", "open")

Reader = Callable[[EpisodeInfo], Any]
Test = Callable[[EpisodeInfo], bool]

_NUMERIC_FIELDS = ("id", "return", "total_reward", "length", "seed", "first_step")
_FIELDS = (*_NUMERIC_FIELDS, "ending", "group", "has_final_observation", "tags")
_WORDS = {"true": True, "false": False, "null": None, "none": None, "nan": math.nan, "inf": math.inf}
_SPELLINGS = {"=": "==", "&&": "and", "&": "and", "||": "or", "|": "or", "!": "not"}
_TOKEN = re.compile(
    r"""(?P<range>\d{1,19}\.\.\d{1,19}(?![\w.]))
      | (?P<number>[-+]?(?:(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|inf)(?![\w.]))
      | (?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019)
      | (?P<word>[^\W\d]\w*(?:\.[\w/-]+)*)
      | (?P<symbol>[=!<>]=|&&|\|\||[=<>!&|()\[\],])
      | (?P<stray>\S)""",
    re.VERBOSE | re.DOTALL,
)


class Filter:
    """Makes a `where` function from the text that the commands' `--where` takes, as in `Filter("return > 100")`.

    Calling it on an `EpisodeInfo` says whether that episode matches. The text is parsed, and never run as Python; a
    mistake in it raises `InvalidError`. Unlike a lambda, a filter can be pickled.
    """

    def __init__(self, text: str) -> None:
        self._text, parser = text, _Parser(text, "filter")
        self._test, self._tags = parser.whole_test(), parser.tags
        self._fitted: set[str] = set()

    def __call__(self, episode: EpisodeInfo) -> bool:
        return self._test(episode)

    def __reduce__(self) -> tuple[Any, ...]:
        return Filter, (self._text,)

    def __repr__(self) -> str:
        return f"Filter({self._text!r})"


def unseen_tags(accepts: Filter, episodes: Iterable[EpisodeInfo]) -> list[str]:
    """The filter's tags that none of these episodes has, if there are episodes. A mistyped tag passes every `!=`."""
    unseen, has_episodes = accepts._tags, False  # noqa: SLF001 (as a method, it would be promised to users)
    for episode in episodes if unseen else ():
        unseen, has_episodes = {name: read for name, read in unseen.items() if read(episode) is None}, True
        if not unseen:
            break
    return list(unseen) if has_episodes else []


def warn_of_unseen_tags(accepts: Filter, episodes: Iterable[EpisodeInfo]) -> None:
    for name in unseen_tags(accepts, episodes):
        logging.getLogger("replaystore").warning("No episode has the tag %s.", name)


@check_fit.register
def _look_for_tags(accepts: Filter, uuids: Collection[str], episodes: Iterable[EpisodeInfo]) -> None:
    """Once for a store that has episodes, though a split makes more samplers."""
    fitted, rest = accepts._fitted, iter(episodes)  # noqa: SLF001
    if not fitted.issuperset(uuids) and (first := next(rest, None)):
        fitted.update(uuids)
        warn_of_unseen_tags(accepts, chain([first], rest))


def parse_field(text: str) -> Reader:
    """A reader of one field, such as `return` or `tags.run`. A missing tag reads as None."""
    parser = _Parser(text, "field")
    field = parser.field()
    parser.finish("the end")
    return field.read


def _equal(left: Any, right: Any) -> bool:
    return left == right or (left != left and right != right)  # `return == nan` must find the NaNs


def _within(item: Any, container: Any) -> bool:
    if isinstance(container, frozenset):
        return not isinstance(item, list | dict) and (math.nan if item != item else item) in container
    return item in container


def _false_across_types(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def guarded(left: Any, right: Any) -> bool:
        try:
            return compare(left, right)
        except TypeError:  # a tag that is missing, or text in one episode and a number in the next
            return False

    return guarded


_is_in = _false_across_types(_within)
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": _equal,
    "!=": lambda left, right: not _equal(left, right),
    "<": _false_across_types(operator.lt),
    "<=": _false_across_types(operator.le),
    ">": _false_across_types(operator.gt),
    ">=": _false_across_types(operator.ge),
    "in": _is_in,
    "not in": lambda left, right: not _is_in(left, right),
}


def _joined(tests: list[Test], decisive: bool) -> Test:
    """`or` when one true test is decisive, `and` when one false one is."""

    def joined(episode: EpisodeInfo) -> bool:
        for test in tests:
            if test(episode) == decisive:
                return decisive
        return not decisive

    return tests[0] if len(tests) == 1 else joined


def _tag_reader(path: list[str]) -> Reader:
    whole = ".".join(path)

    def read(episode: EpisodeInfo) -> Any:
        value: Any = episode.tags
        if whole in value:  # a flat name with dots in it
            return value[whole]
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    return read


class _Token(NamedTuple):
    kind: str
    text: str
    position: int


class _Operand(NamedTuple):
    read: Reader
    start: _Token
    field: str | None = None
    constant: Any = None


class _Parser:
    def __init__(self, source: str, what: str) -> None:
        if len(source) > MAX_CHARACTERS:
            raise InvalidError(f"The {what} has {len(source):,} characters; the limit is {MAX_CHARACTERS:,}.")
        self._source, self._what = source, what
        self._matches = _TOKEN.finditer(source)
        self._next = _Token("start", "", 0)
        self.tags: dict[str, Reader] = {}
        self._listed = 0
        self._advance()

    def whole_test(self) -> Test:
        test = self.either(0)
        self.finish('"and", "or" or the end')
        return test

    def either(self, depth: int) -> Test:
        tests = [self._both(depth)]
        while self._accept("or"):
            tests.append(self._both(depth))
        return _joined(tests, True)

    def field(self) -> _Operand:
        start = self._next
        name, *path = start.text.split(".")
        if start.kind != "word":
            self._expected("a field or a value" if self._what == "filter" else "a field")
        if name not in _FIELDS or (path and name != "tags"):
            self._refuse_field(start)
        self._advance()
        if name != "tags":
            return _Operand(operator.attrgetter("total_reward" if name == "return" else name), start, name)
        while self._accept("["):
            if self._next.kind != "string":
                self._expected("a tag's name in quotes")
            path.append(self._constant())
            self._require("]")
        if not path:
            return _Operand(operator.attrgetter("tags"), start, name)
        self.tags[".".join(path)] = read = _tag_reader(path)
        return _Operand(read, start, name)

    def finish(self, expected: str) -> None:
        if self._next.kind != "end":
            self._expected(expected)

    def _both(self, depth: int) -> Test:
        tests = [self._negation(depth)]
        while self._accept("and"):
            tests.append(self._negation(depth))
        return _joined(tests, False)

    def _negation(self, depth: int) -> Test:
        negated = False
        while self._accept("not"):
            negated = not negated
        if self._accept("("):
            if depth >= MAX_NESTING:
                self._refuse(self._next, f"parentheses nest more than {MAX_NESTING} deep")
            test = self.either(depth + 1)
            self._require(")")
        else:
            test = self._comparison()
        return (lambda episode: not test(episode)) if negated else test

    def _comparison(self) -> Test:
        left, tests = self._operand(), []
        while sign := self._sign():
            right = self._operand(may_be_list=sign.endswith("in"))
            tests.append(self._compare(left, sign, right))
            left = right
        if tests:
            return _joined(tests, False)
        # A bare number would match every episode, which `delete` must never be told by accident.
        if left.field not in ("tags", "has_final_observation"):
            self._expected("a comparison such as == or >")
        return lambda episode: bool(left.read(episode))

    def _sign(self) -> str | None:
        if self._accept("not"):
            self._require("in")
            return "not in"
        return next((sign for sign in _COMPARISONS if self._accept(sign)), None)

    def _compare(self, left: _Operand, sign: str, right: _Operand) -> Test:
        if left.field is None and right.field is None:
            self._refuse(left.start, "one side of a comparison must be a field, and fields take no quotes")
        if sign.endswith("in") and right.field not in ("tags", "group") and not isinstance(right.constant, frozenset):
            self._refuse(right.start, '"in" takes a list, such as [1, 2], or a tag')
        self._check_constant(left.field, right)
        self._check_constant(right.field, left)
        compare, read_left, read_right = _COMPARISONS[sign], left.read, right.read
        return lambda episode: compare(read_left(episode), read_right(episode))

    def _check_constant(self, field: str | None, other: _Operand) -> None:
        if other.field is not None:
            return
        for value in other.constant if isinstance(other.constant, frozenset) else [other.constant]:
            if field in _NUMERIC_FIELDS and isinstance(value, str):
                self._refuse(other.start, f"{field} is a number, so compare it with one, without quotes")
            if field == "ending" and value not in ENDINGS:
                self._refuse(other.start, f"an ending is one of {', '.join(ENDINGS)}")

    def _operand(self, may_be_list: bool = False) -> _Operand:
        start = self._next
        if may_be_list and (self._accept("[") or self._accept("(")):
            value: Any = self._list("]" if start.text == "[" else ")")
        elif may_be_list and self._accept("packed"):
            value = self._packed()
        elif self._at_constant():
            value = self._constant()
        else:
            return self.field()
        return _Operand(lambda episode: value, start, constant=value)

    def _list(self, closing: str) -> frozenset[Any]:
        items: list[Any] = []
        while not self._accept(closing):
            if self._next.kind == "range":
                items += self._range()
            elif self._at_constant():
                items.append(self._constant())
            else:
                self._expected(f'a number, text in quotes or "{closing}"')
            if self._next.text != closing:
                self._require(",")
        return frozenset(items)

    def _range(self) -> range:
        token = self._advance()
        first, last = map(int, token.text.split(".."))
        if last < first:
            self._refuse(token, "a range goes from its lowest number to its highest")
        self._count_listed(token, last + 1 - first)
        return range(first, last + 1)

    def _packed(self) -> frozenset[int]:
        """The gaps between rising numbers, as text with spaces between them, in zlib and then URL-safe base64."""
        self._require("(")
        token, inflater = self._advance(), zlib.decompressobj()
        try:
            content = inflater.decompress(base64.urlsafe_b64decode(token.text[1:-1]), 4 * MAX_LISTED)
            gaps = list(map(int, content.split())) if inflater.eof else None
        except (ValueError, zlib.error):
            gaps = None
        if gaps is None:
            self._refuse(token, "this packed list is cut short or changed. Copy the whole filter again")
        self._require(")")
        self._count_listed(token, len(gaps))
        return frozenset(accumulate(gaps))

    def _count_listed(self, token: _Token, amount: int) -> None:
        self._listed += amount
        if self._listed > MAX_LISTED:
            self._refuse(token, f"lists may stand for {MAX_LISTED:,} numbers. For more, compare with < and >")

    def _at_constant(self) -> bool:
        kind, text, _ = self._next
        return kind in ("number", "string") or text.lower() in _WORDS or text in ENDINGS

    def _constant(self) -> Any:
        kind, text, _ = self._advance()
        if kind == "string":
            return re.sub(r"\\([\\\"'])", r"\1", text[1:-1])
        if kind == "word":
            return _WORDS.get(text.lower(), text)
        try:
            return int(text)
        except ValueError:
            return float(text)

    def _advance(self) -> _Token:
        token, match = self._next, next(self._matches, None)
        if match is None:
            self._next = _Token("end", "", len(self._source))
        else:
            self._next = _Token(str(match.lastgroup), match.group(), match.start())
        if self._next.kind == "stray" and self._next.text in "\"'\u201c\u2018":
            self._refuse(self._next, "this quote is never closed")
        return token

    def _accept(self, text: str) -> bool:
        found = _SPELLINGS.get(self._next.text, self._next.text.lower()) == text
        if found:
            self._advance()
        return found

    def _require(self, text: str) -> None:
        if not self._accept(text):
            self._expected(f'"{text}"')

    def _expected(self, wanted: str) -> NoReturn:
        found = "the end" if self._next.kind == "end" else repr(self._next.text[:40])
        self._refuse(self._next, f"expected {wanted}, but found {found}")

    def _refuse_field(self, token: _Token) -> NoReturn:
        word = token.text[:40]
        name, dot, rest = word.partition(".")
        close = nearest(name.lower(), _FIELDS)
        advice = f"Did you mean {close}{dot}{rest}?" if close and close != name else f"A tag is tags.{word}."
        if self._what == "filter":
            advice += f' Text goes in quotes, "{word}", and in a shell the whole filter goes in single quotes.'
        self._refuse(
            token, f"there is no field {word!r}. {advice} The fields are {', '.join(_FIELDS[:-1])} and tags.NAME"
        )

    def _refuse(self, token: _Token, reason: str) -> NoReturn:
        excerpt = self._source[max(0, token.position - 40) : token.position + 40]
        raise InvalidError(f"In the {self._what} `{excerpt}`, at character {token.position + 1}: {reason}.")
