"""The flags of `megalm chat`."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.config.settings import TokenizerFlags
from megalm.tasks.generate import config as generate
from megalm.tasks.generate.config import PlacementFlags, PromptFlags, SamplingFlags, copy_flag


@dataclass(frozen=True)
class ConversationFlags:
    """Conversation."""

    system: str | None = flag(None, "a system message, which starts the conversation and is never dropped")
    chat_template: str | None = copy_flag(PromptFlags, "chat_template")
    chat_template_kwargs: str | None = copy_flag(PromptFlags, "chat_template_kwargs")
    seq_length: int | None = flag(
        None,
        "the most tokens in the conversation; the oldest turns are dropped (default: the model's context)",
        least=2,
    )


@dataclass(frozen=True)
class AnswerFlags(SamplingFlags):
    """Sampling."""

    max_new_tokens: int = flag(1024, "the most tokens in an answer", least=1)
    seed: int = flag(1234, "the sampling seed, which is combined with each message's number", least=0)


@dataclass(frozen=True)
class ChatSettings:
    """Model."""

    init_from: str = copy_flag(generate.GenerateSettings, "init_from")
    lora_base: str | None = copy_flag(generate.GenerateSettings, "lora_base")
    conversation: ConversationFlags = field(default_factory=ConversationFlags)
    sampling: AnswerFlags = field(default_factory=AnswerFlags)
    placement: PlacementFlags = field(default_factory=PlacementFlags)
    tokenizer: TokenizerFlags = field(default_factory=TokenizerFlags)


SETTINGS = ChatSettings
ABOUT = "Answers each line of standard input, as one conversation. /clear starts a new one, and /exit or Ctrl-D leaves."
REPLACED = generate.REPLACED | {
    "prompt": "pipe the message in, or use `megalm generate --chat`.",
    "input": "pipe the messages in, or use `megalm generate --chat`.",
    "system_prompt": "use --system.",
}
