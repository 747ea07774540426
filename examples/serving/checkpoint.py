"""A model's config, tokenizer and tensors."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

from serving.config import parse_config
from serving.files import ModelFiles

# Importing ml_dtypes also teaches NumPy, and so safetensors, the name bfloat16.
FLOAT_TYPES = (np.float32, np.float16, ml_dtypes.bfloat16)


class Checkpoint:
    def __init__(self, model: str) -> None:
        self._model = model
        # The weights come later, so that a bad config or prompt is refused before their download.
        self._files = ModelFiles(model)
        fields = _read_json(self._files.required("config.json"))
        self.config = parse_config(fields)

        generation = self._files.optional("generation_config.json")
        eos = (fields | (_read_json(generation) if generation else {})).get("eos_token_id")
        self.eos_ids = frozenset([eos] if isinstance(eos, int) else eos or ())

        tokenizer = self._files.required("tokenizer.json")
        self._tokenizer = _read(tokenizer, lambda path: Tokenizer.from_file(str(path)))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, prompt: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(prompt).ids
        if not prompt or not ids:
            raise ValueError("a prompt is empty, expected at least one token")
        if max(ids) >= self.config.vocab_size:
            raise ValueError(
                f"a prompt has token {max(ids)}, and the model knows only {self.config.vocab_size}"
            )
        return ids

    def decode_completion(self, prompt: list[int], completion: list[int]) -> str:
        # With the prompt, since some tokenizers drop the space that a text begins with.
        text: str = self._tokenizer.decode(prompt + completion)
        return text[len(self._tokenizer.decode(prompt)) :]

    def tensor(self, name: str, *shape: int) -> NDArray[Any]:
        if name not in self._file_of_tensor:
            raise ValueError(f"{self._model} has no tensor {name}")
        with _open_tensors(self._file_of_tensor[name]) as file:
            values: NDArray[Any] = file.get_tensor(name)
        if values.shape != shape or values.dtype not in FLOAT_TYPES:
            raise ValueError(
                f"{name} is {values.dtype} {values.shape}, expected 16- or 32-bit floats {shape}"
            )
        return values

    @cached_property
    def _file_of_tensor(self) -> dict[str, Path]:
        if index := self._files.optional("model.safetensors.index.json"):
            shard_of_tensor = _read_json(index)["weight_map"]
            paths = {shard: self._files.required(shard) for shard in sorted(set(shard_of_tensor.values()))}
            return {name: paths[shard] for name, shard in shard_of_tensor.items()}
        path = self._files.required("model.safetensors")
        with _open_tensors(path) as file:
            return dict.fromkeys(file.keys(), path)


def _read(path: Path, parse: Callable[[Path], Any]) -> Any:
    try:
        return parse(path)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ValueError(f"{path} is damaged: {error}") from error


def _read_json(path: Path) -> Any:
    return _read(path, lambda path: json.loads(path.read_bytes()))


def _open_tensors(path: Path) -> Any:
    return _read(path, partial(safe_open, framework="numpy"))
