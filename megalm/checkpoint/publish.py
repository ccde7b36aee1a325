"""Uploads an exported model to the Hugging Face hub."""

import importlib.util
import shlex
from pathlib import Path

from megalm.config.reports import ReportFlags
from megalm.errors import UserError


def check_publishing(flags: ReportFlags, exports: bool) -> None:
    """Refuses before training what is sure to fail after it. Needs no network, which a login node alone may have."""
    if flags.push_to_hub is None:
        if flags.hub_public:
            raise UserError("--hub-public needs --push-to-hub REPO.")
        return
    if not exports:
        raise UserError("--push-to-hub uploads the folder of --export-to. Add --export-to DIR.")
    if importlib.util.find_spec("huggingface_hub") is None:
        raise UserError("--push-to-hub needs the hub's client. Run `pip install huggingface_hub`, or drop the flag.")
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(flags.push_to_hub)
    except ValueError:
        raise UserError(
            f"--push-to-hub {flags.push_to_hub!r} is not a repository's name. Use OWNER/NAME, of letters, digits, "
            "'-', '_' and '.'."
        ) from None


def upload(folder: Path, repo: str, public: bool) -> str:
    """Returns the repository's address."""
    from huggingface_hub import HfApi

    api = HfApi()
    repo_id = api.create_repo(repo, private=not public, exist_ok=True).repo_id
    api.upload_folder(
        repo_id=repo_id,
        folder_path=folder,
        commit_message="Upload the model that megalm trained",
        # An earlier upload's shards would be loaded in place of these.
        delete_patterns=["model*.safetensors", "model.safetensors.index.json"],
    )
    return f"{api.endpoint}/{repo_id}"


def warning_for(error: Exception, folder: Path, repo: str) -> str:
    cause = next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
    return (
        f"warning: could not upload to {repo} ({cause}). The model is safe in {folder}. Run the same command to try "
        f"again, or `{shlex.join(['hf', 'upload', repo, str(folder)])}` where there is a network."
    )
