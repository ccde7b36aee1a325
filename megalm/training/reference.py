"""The reference model: the one that a run started from. Checkpoints record where it is, but hold no copy of it."""

from contextlib import suppress
from dataclasses import dataclass, replace

from megalm.checkpoint.load import open_model
from megalm.config.settings import Settings
from megalm.errors import UserError
from megalm.training.start import Start


@dataclass(frozen=True)
class Reference:
    """Checkpoints store these field names."""

    folder: str
    identity: str
    new_tokens: tuple[int, ...] = ()  # The tokens that the run added, whose rows start as the mean of the others.


def reference_of(start: Start, new_tokens: tuple[int, ...]) -> Reference | None:
    """The language model that the run started from, if any. It may have moved since: `locate_reference` finds it."""
    if start.state is None:
        if start.source is None or start.source.config.num_labels:
            return None
        return Reference(str(start.source.folder.resolve()), start.source.identity, new_tokens)
    if stored := start.state.get("reference"):
        return Reference(stored["folder"], stored["identity"], tuple(stored["new_tokens"]))
    if stored := start.state["data"].get("ppo"):  # In older checkpoints, only PPO recorded its reference.
        return Reference(stored["folder"], stored["reference"], new_tokens)
    return None


def required(reference: Reference | None) -> Reference:
    if reference is None:
        raise UserError("this task improves a language model. Give one with --init-from, such as `megalm sft`'s.")
    return reference


def locate_reference(reference: Reference, settings: Settings) -> Reference:
    """The reference with the folder that holds it now, which is the recorded one or that of --init-from."""
    for name in filter(None, (reference.folder, settings.start.init_from)):
        with suppress(UserError):
            if (source := open_model(name, lora_base=settings.start.lora_base)).identity == reference.identity:
                return replace(reference, folder=str(source.folder.resolve()))
    raise UserError(
        f"the model that this run started from, which is its reference model, is no longer in {reference.folder}. "
        "Give its new place as --init-from."
    )
