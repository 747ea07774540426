"""Lets the layers of one forward pass share the `Visibility` of a mask that carries none, or of no mask."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from kernrt._op import Array
from kernrt.compat.transformers._masks import version_of
from kernrt.compat.transformers._visibility import Visibility


class _ForwardPass(threading.local):
    """Nothing announces a pass, and a caller may refill a mask between two, unseen under inference mode.

    So one is taken to begin when a layer comes again, or a layer of another model comes.
    """

    def __init__(self) -> None:
        self._model = 0
        self._layers: set[int] = set()
        self._known: dict[Hashable, tuple[Callable[[], Array], Visibility]] = {}

    def share(
        self, layer: Any, mask: Array | None, key: Hashable, make: Callable[[], Visibility]
    ) -> Visibility:
        model = id(getattr(layer, "config", None))
        if model != self._model or id(layer) in self._layers:
            self._model, self._layers, self._known = model, set(), {}
        self._layers.add(id(layer))
        if mask is None:
            owner = layer
        else:
            owner, key = mask, (key, id(mask), version_of(mask))
        # A dead mask's id may now be another's.
        self._known = {each: entry for each, entry in self._known.items() if entry[0]() is not None}
        if key not in self._known:
            self._known[key] = weakref.ref(owner), make()
        return self._known[key][1]


FORWARD_PASS = _ForwardPass()
