"""From a run's flags to the few steps that stand in for it. Needs no torch."""

from dataclasses import dataclass, replace

from megalm.config.flags import flag_name, non_default, with_flags_set
from megalm.config.verify import VerifySettings
from megalm.data.sources import open_sources
from megalm.engine.job import Run, resolve_run
from megalm.engine.origin import find_start
from megalm.engine.vocabulary import Vocabulary, resolve_vocabulary
from megalm.errors import UserError
from megalm.tasks.pretrain_job import outline
from megalm.verify.shrink import shrunk

STAND_IN_VOCABULARY = 1009  # Prime, so that it needs filler rows on any layout.


@dataclass(frozen=True)
class Trial:
    job: Run  # What the ranks run.
    weights: str | None  # What to load; None is fresh weights.
    data: Run | None  # What to read samples with; None is random tokens.


def prepare_trial(settings: VerifySettings, world: int | None) -> Trial:
    """Refuses what `megalm pretrain` would, except that it needs neither data nor a run's length."""
    start = find_start(settings)
    outlined, notices = outline(settings, start, world), []
    has_data = bool(settings.data.data_path or settings.data.train_data_path)
    record = open_sources(settings.data).record if has_data else None
    vocabulary = resolve_vocabulary(settings.tokenizer, record, start.source)
    if not (has_data or vocabulary.size or settings.model.vocab_size or start.architecture):
        vocabulary = Vocabulary(STAND_IN_VOCABULARY)
        notices.append(f"note: nothing gives the vocabulary's size, so it is {STAND_IN_VOCABULARY}.")
    real = resolve_run(
        with_flags_set(settings, seq_length=outlined.seq_length), start, vocabulary, outlined.seq_length, world
    )
    if real.config.num_labels:
        raise UserError("verify checks the next-token loss, but this model has a scalar head. Name a language model.")

    config = replace(real.config, embedding_dropout=0.0, hidden_dropout=0.0, attention_dropout=0.0)
    if config != real.config:
        notices.append("note: dropout is turned off, since its masks depend on the layout.")
    outputs = [
        *non_default(settings.saving),
        *non_default(settings.reports),
        *non_default(settings.export),
        *["profile"] * settings.speed.profile,
    ]
    if unused := [flag_name(name) for name in outputs if name != "load"]:
        notices.append(f"note: verify saves and reports nothing, in spite of {', '.join(unused)}.")
    if not has_data:
        notices.append("note: there is no data, so the samples are random tokens, unevenly scored.")
    job, changes = shrunk(replace(real, config=config), settings.verify.shrink)
    weights = str(start.source.folder) if start.source and job.config == config else None
    if changes:
        fresh = ", with fresh weights" if start.source and not weights else ""
        notices.append(f"note: shrunk on the same layout{fresh}: {', '.join(changes)}. --no-shrink checks it all.")
    data = replace(real, seq_length=job.seq_length) if has_data else None
    return Trial(replace(job, notices=(*real.notices, *notices)), weights, data)
