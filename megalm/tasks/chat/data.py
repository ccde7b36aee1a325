"""Validates `megalm chat`'s flags before any rank starts, and keeps a conversation in the context. Needs no torch."""

from dataclasses import dataclass, field, replace

from megalm.config.settings import Settings
from megalm.data.rows.conversation import Conversation, Message
from megalm.data.rows.encode import MalformedRow
from megalm.data.rows.template import ChatTemplate
from megalm.errors import UserError
from megalm.inference.config import SamplingParams, longest_text, prompt_problem
from megalm.models.config import ModelConfig
from megalm.tasks.chat.config import ChatSettings
from megalm.tasks.finetune.config import template_arguments
from megalm.tasks.generate.data import check_text, open_language_model, sampling_params
from megalm.tokenizer.load import Tokenizer
from megalm.training.run import Run


@dataclass(frozen=True)
class Chat:
    tokenizer: Tokenizer
    template_kwargs: str | None
    system: str | None
    sampling: SamplingParams
    stop_strings: tuple[str, ...]
    context: int  # The most tokens in a prompt and its answer.

    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, template_arguments(self.template_kwargs))


@dataclass
class History:
    """The turns that the model still sees: pairs of a user's message and its answer."""

    chat: Chat
    config: ModelConfig
    turns: list[Message] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.template = self.chat.template()

    def conversation(self, message: str, dropped: int = 0) -> Conversation:
        system = [] if self.chat.system is None else [Message("system", self.chat.system)]
        return Conversation((*system, *self.turns[2 * dropped :], Message("user", message)))

    def prompt(self, message: str) -> tuple[list[int], int]:
        """The tokens that ask for an answer to `message`, and how many of the oldest turns were dropped for it.

        They are dropped until there is room for --max-new-tokens, or for half of the context if that is less.
        A message that cannot be answered raises MalformedRow, and drops nothing.
        """
        context = self.chat.context
        room = min(self.chat.sampling.max_new_tokens, context // 2)
        for dropped in range(len(self.turns) // 2 + 1):
            tokens = self.template.prompt_tokens(self.conversation(message, dropped), context)
            if len(tokens) + room <= context:
                break
        if len(tokens) >= context:
            raise MalformedRow(f"with the template and any --system, it fills all {context:,} tokens of the context")
        if problem := prompt_problem(tokens, self.config):
            raise MalformedRow(problem)
        del self.turns[: 2 * dropped]
        return tokens, dropped

    def add(self, message: str, answer: str) -> None:
        self.turns += [Message("user", message), Message("assistant", answer)]


def prepare(flags: ChatSettings, world: int | None) -> Run[Settings, Chat]:
    talk = flags.conversation
    run, source, tokenizer = open_language_model(flags, flags.tokenizer, talk.chat_template, world)
    template = ChatTemplate(tokenizer)
    if not template.sources:
        raise UserError(
            f"{flags.init_from} has no chat template, so it was probably not trained to chat. Give --chat-template "
            "chatml or FILE, or continue plain text with `megalm generate`."
        )
    context = talk.seq_length or run.config.max_position_embeddings
    if (limit := longest_text(run.config)) and context > limit:
        raise UserError(f"--seq-length {context} is more than the model's {limit} learned positions. Use {limit}.")
    sampling = sampling_params(flags.sampling, source, tokenizer, template.stop_token())
    check_text("--system", talk.system or "")
    chat = Chat(tokenizer, talk.chat_template_kwargs, talk.system, sampling, flags.sampling.stop_strings, context)
    history = History(chat, run.config)
    try:
        history.prompt("?")
        ignored = history.template.dropped(history.conversation("?"), add_generation_prompt=True)
    except MalformedRow as error:
        raise UserError(f"no message could be answered: {error}. Check --system and --seq-length.") from None
    notices = [f"warning: the chat template leaves out the {lost.field}. {lost.remedy}." for lost in ignored]
    if run.layout.dp * run.layout.cp > run.layout.ep:
        notices.append("note: one replica answers, so --dp and --cp add no speed to a chat.")
    return replace(run.with_notices(*notices).with_data(chat), interactive=True)
