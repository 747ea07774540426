"""Finds a model's files, in a folder or on the Hugging Face hub."""

from pathlib import Path


class ModelFiles:
    """Asks the hub for each file by name, since a mirror may be unable to list a repository."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._is_folder = Path(model).is_dir()
        self._commit: str | None = None

    def optional(self, name: str) -> Path | None:
        try:
            return self.required(name)
        except _AbsentError:
            return None

    def required(self, name: str) -> Path:
        path = Path(self._model, name) if self._is_folder else self._download(name)
        if not path.is_file():
            raise _AbsentError(f"{self._model} has no {name}")
        return path

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            path = Path(hf_hub_download(self._model, name, revision=self._commit))
        except Exception as error:  # The hub's errors, and those of its HTTP client, share no narrower base.
            kind = _AbsentError if isinstance(error, EntryNotFoundError) else ValueError
            raise kind(
                f"{self._model} is not a folder, and the Hugging Face hub did not give its {name}: {error}"
            ) from error
        # The cache names a folder for each commit. All files come from one, even during a push.
        self._commit = self._commit or path.parent.name
        return path


class _AbsentError(ValueError):
    pass
