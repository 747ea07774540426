"""A user's change to attention, as a few lines of C++."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kernrt._op import dtype_name

SNIPPETS = ("score", "mask", "first_key", "end_key", "output")
# The C++ type of an element, and its DLPack code and bits.
TENSOR_TYPES = {
    "float32": ("float", "kDLFloat", 32),
    "float16": ("Half", "kDLFloat", 16),
    "bfloat16": ("BFloat16", "kDLBfloat", 16),
    "int8": ("int8_t", "kDLInt", 8),
    "uint8": ("uint8_t", "kDLUInt", 8),
    "int16": ("int16_t", "kDLInt", 16),
    "int32": ("int32_t", "kDLInt", 32),
    "int64": ("int64_t", "kDLInt", 64),
    "bool": ("bool", "kDLBool", 8),
}
_MAX_EXTRAS = 16
_MAX_AXES = 4
# In lower case, since capitals may be macros, and with no underscore at either end, as generated names have.
_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_MAX_NAME_LENGTH = 48
_VARIABLES = frozenset("score value request token query key kv_len head kv_head channel".split())  # noqa: SIM905
_CPP_WORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum errno explicit export extern false float for
    friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires return short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true try typedef typeid typename union unsigned
    using virtual void volatile wchar_t while xor xor_eq""".split()  # noqa: SIM905
)


@dataclass(frozen=True, init=False)
class AttentionVariant:
    """C++ that `Attention(variant=...)` compiles into its kernels. Immutable and hashable.

    Each piece is an expression, or statements that `return`. It reads a scalar by its name, and a tensor as
    `name(i, j)`, where each index is clamped to its axis.

    Args:
        name: for messages and the cache.
        score: the new score, from `score`, which has been scaled. It also knows `request`, `token` (the row
            of `q`), `query` and `key` (positions in the request), `kv_len`, `head` and `kv_head`.
        mask: whether the query sees the key, from the same but `score`. It applies on top of all other masks.
        first_key, end_key: the query sees only keys in `[first_key, end_key)`, from `request`, `token`,
            `query` and `kv_len`. Unlike with `mask`, the others cost no time.
        output: the new result, from `value`, `token`, `head`, `kv_head` and `channel`.
        softmax: if false, the scores themselves weigh the values, and hidden keys weigh 0.
        tensors: for each name, its dtype and number of axes.
        scalars: for each name, `float`, `int` or `bool`.
    """

    name: str
    score: str | None
    mask: str | None
    first_key: str | None
    end_key: str | None
    output: str | None
    softmax: bool
    tensors: tuple[tuple[str, tuple[str, int]], ...]
    scalars: tuple[tuple[str, type], ...]

    def __init__(
        self,
        name: str,
        *,
        score: str | None = None,
        mask: str | None = None,
        first_key: str | None = None,
        end_key: str | None = None,
        output: str | None = None,
        softmax: bool = True,
        tensors: Mapping[str, tuple[Any, int]] | None = None,
        scalars: Mapping[str, type] | None = None,
    ) -> None:
        if not isinstance(softmax, bool):
            raise TypeError(f"AttentionVariant: softmax is {softmax!r}, expected a bool")
        snippets = dict(zip(SNIPPETS, (score, mask, first_key, end_key, output), strict=True))
        self.__dict__.update(
            {piece: _checked_snippet(piece, text) for piece, text in snippets.items()},
            name=_checked_name("name", name),
            softmax=softmax,
            tensors=tuple((key, _tensor_type(key, given)) for key, given in _extras("tensors", tensors)),
            scalars=tuple((key, _scalar_type(key, given)) for key, given in _extras("scalars", scalars)),
        )
        if shared := dict(self.tensors).keys() & dict(self.scalars).keys():
            raise ValueError(f"AttentionVariant: {min(shared)!r} names both a tensor and a scalar")
        if (count := len(self.tensors) + len(self.scalars)) > _MAX_EXTRAS:
            raise ValueError(
                f"AttentionVariant: there are {count} tensors and scalars, expected at most {_MAX_EXTRAS}"
            )


def _checked_snippet(piece: str, text: Any) -> str | None:
    if text is not None and not isinstance(text, str):
        raise TypeError(f"AttentionVariant: {piece} has type {type(text).__name__}, expected C++ as a string")
    if text is not None and not text.strip():
        raise ValueError(f"AttentionVariant: {piece} is empty, expected C++ or None")
    return text


def _checked_name(subject: str, name: Any) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name) > _MAX_NAME_LENGTH:
        raise ValueError(
            f"AttentionVariant: {subject} is {name!r}, expected up to {_MAX_NAME_LENGTH} lower-case letters, "
            "digits and single underscores, as in 'bias_2'"
        )
    return name


def _extras(subject: str, given: Any) -> Iterator[tuple[str, Any]]:
    """Also takes the pairs that a variant holds, so that `dataclasses.replace` works."""
    try:
        by_name = dict(() if given is None else given)
    except (TypeError, ValueError):
        raise TypeError(f"AttentionVariant: {subject} is {given!r}, expected a dict by name") from None
    for name in by_name:
        if _checked_name(f"a name in {subject}", name) in _VARIABLES | _CPP_WORDS:
            owner = "the variant's code" if name in _VARIABLES else "C++"
            raise ValueError(f"AttentionVariant: {subject} has {name!r}, which has a meaning in {owner}")
    return iter(sorted(by_name.items()))


def _tensor_type(name: str, given: Any) -> tuple[str, int]:
    subject = f"tensors[{name!r}]"
    if not isinstance(given, (tuple, list)) or len(given) != 2 or type(given[1]) is not int:
        raise TypeError(
            f"AttentionVariant: {subject} is {given!r}, expected a dtype and a number of axes, "
            "as in ('float32', 2)"
        )
    dtype, axes = dtype_name("AttentionVariant", subject, given[0]), given[1]
    if dtype not in TENSOR_TYPES:
        raise TypeError(
            f"AttentionVariant: {subject} has dtype {dtype}, expected one of {', '.join(TENSOR_TYPES)}"
        )
    if not 0 <= axes <= _MAX_AXES:
        raise ValueError(f"AttentionVariant: {subject} has {axes} axes, expected 0 to {_MAX_AXES}")
    return dtype, axes


def _scalar_type(name: str, given: Any) -> type:
    if not any(given is kind for kind in (float, int, bool)):
        raise TypeError(f"AttentionVariant: scalars[{name!r}] is {given!r}, expected float, int or bool")
    kind: type = given
    return kind
