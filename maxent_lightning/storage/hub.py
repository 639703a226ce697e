"""One branch of a model repository on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HTTPError, RevisionNotFoundError

from maxent_lightning.errors import RunError
from maxent_lightning.storage.checkpoints import ADAPTER_CONFIG

LAST_CHECKPOINT = "last-checkpoint"
_MODEL_FILES = ("config.json", ADAPTER_CONFIG, "*.safetensors", "pytorch_model*.bin", "*.index.json")


@dataclass(frozen=True)
class HubBranch:
    repo_id: str
    revision: str
    endpoint: str | None = None

    def __str__(self) -> str:
        return f"{self.repo_id}@{self.revision}"

    def create(self, *, private: bool) -> "HubBranch":
        """Make the repository and the branch unless they exist. The result has the repository's full name."""
        api = HfApi(self.endpoint)
        with self._explained():
            repo_id = api.create_repo(self.repo_id, private=private, exist_ok=True).repo_id
            try:
                api.list_repo_files(repo_id, revision=self.revision)
            except RevisionNotFoundError:
                first = api.list_repo_commits(repo_id)[-1]  # a branch from a later commit would inherit a model
                api.create_branch(repo_id, branch=self.revision, revision=first.commit_id, exist_ok=True)
        return HubBranch(repo_id, self.revision, self.endpoint)

    def holds_model(self) -> bool:
        with self._explained():
            return any(map(_is_model_file, HfApi(self.endpoint).list_repo_files(self.repo_id, revision=self.revision)))

    def commit(self, folder: Path, message: str) -> None:
        """Upload the folder in one commit, which also deletes what the new model or checkpoint would leave stale."""
        api = HfApi(self.endpoint)
        new = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        replaces_checkpoint = (folder / LAST_CHECKPOINT).exists()
        with self._explained():
            stale = [
                CommitOperationDelete(name)
                for name in api.list_repo_files(self.repo_id, revision=self.revision)
                if name not in new
                and (_is_model_file(name) or (replaces_checkpoint and name.startswith(f"{LAST_CHECKPOINT}/")))
            ]
            added = [CommitOperationAdd(name, path) for name, path in new.items()]
            api.create_commit(self.repo_id, [*stale, *added], commit_message=message, revision=self.revision)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (HTTPError, OSError, RuntimeError) as error:  # the last is how the client reports a failed transfer
            raise RunError(f"hub: cannot write to {self}. {' '.join(str(error).split())[:400]}") from error


def _is_model_file(name: str) -> bool:
    return "/" not in name and any(map(PurePosixPath(name).match, _MODEL_FILES))
