"""Trains a byte-level BPE or a SentencePiece tokenizer on a sample of the input."""

import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megalm.data.preprocess.config import TrainTokenizerConfig
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.reader import Reader
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.tokenizer.backends import JsonTokenizer, SentencePieceTokenizer, Tokenizer
from megalm.tokenizer.files import END_OF_TEXT, MODEL_INPUTS, TOKENIZER_FILES

BUILT_IN_TOKENS = {"bpe": (END_OF_TEXT,), "sentencepiece": ("<unk>", "<s>", "</s>")}
SENTENCE_CHARACTERS = 1000  # SentencePiece drops a sentence of over 4,192 bytes.


class Trained(NamedTuple):
    tokenizer: Tokenizer
    documents: int
    characters: int
    bad: int


def train_tokenizer(config: TrainTokenizerConfig) -> Trained:
    """Trains a tokenizer, and writes it to the folder `config.output`."""
    built_in = BUILT_IN_TOKENS[config.kind]
    extra = [token for token in dict.fromkeys(config.special_tokens) if token not in built_in]
    if config.vocab_size < (least := 256 + len(built_in) + len(extra)):
        raise UserError(f"--vocab-size must be at least {least}, to hold each byte and the special tokens.")
    folder = Path(config.output).expanduser().resolve()
    inputs = list_inputs(config.input, config.reading)
    old_files = _replaceable(folder, inputs, config.overwrite)
    reader = Reader(config.reading, config.json_keys)
    texts = list(_sample(reader, inputs, config.sample_mb * 10**6))
    if not texts:
        first = f" The first bad record: {reader.examples[0]}." if reader.examples else ""
        raise UserError(f"the input has no text to learn from.{first}")
    tokenizer = (_bpe if config.kind == "bpe" else _sentencepiece)(texts, config.vocab_size, extra)
    with atomic_write(folder) as temporary:
        temporary.mkdir()
        for name, content in tokenizer.files().items():
            (temporary / name).write_bytes(content)
        for path in old_files:
            path.unlink()
    return Trained(tokenizer, len(texts), sum(map(len, texts)), reader.skipped)


def _replaceable(folder: Path, inputs: Sequence[Input], overwrite: bool) -> list[Path]:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output {folder} is a file. Give a folder.")
    files = list(folder.iterdir()) if folder.exists() else []
    read = {Path(source.name).resolve() for source in inputs}
    if others := [path for path in files if path.name not in TOKENIZER_FILES or path.resolve() in read]:
        raise UserError(f"--output {folder} holds other files, such as {others[0].name}. Give a new or empty folder.")
    if files and not overwrite:
        raise UserError(f"--output {folder} holds a tokenizer. Replace it with --overwrite, or give another folder.")
    return files


def _sample(reader: Reader, inputs: Sequence[Input], budget: int) -> Iterator[str]:
    """An equal share of `budget` characters from the start of each input. What small inputs leave goes to the rest."""
    for done, source in enumerate(sorted(inputs, key=lambda source: source.size() or sys.maxsize)):
        floor = budget - budget // (len(inputs) - done)
        for text in (text for texts in reader.texts(source) for text in texts if text):
            if budget <= floor:
                break
            yield text[: budget - floor]
            budget = max(budget - len(text), floor)


def _bpe(texts: Sequence[str], vocab_size: int, extra: Sequence[str]) -> Tokenizer:
    import tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT, *extra],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )
    backend.train_from_iterator(texts, trainer, length=len(texts))
    return JsonTokenizer(
        backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "model_input_names": MODEL_INPUTS}
    )


def _sentencepiece(texts: Sequence[str], vocab_size: int, extra: Sequence[str]) -> Tokenizer:
    """BPE with byte fallback and no normalisation, so that any text decodes to exactly what was encoded."""
    try:
        import sentencepiece
    except ImportError:
        raise UserError("--kind sentencepiece needs `pip install sentencepiece`.") from None
    model = io.BytesIO()
    lines = (line for text in texts for line in text.split("\n"))
    size = SENTENCE_CHARACTERS
    try:
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=(line[start : start + size] for line in lines for start in range(0, len(line), size)),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            user_defined_symbols=list(extra),
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2].partition(" Increase")[0].strip() or str(error)
        raise UserError(f"SentencePiece could not train ({cause}). Give more text or a larger --vocab-size.") from None
    return SentencePieceTokenizer(model.getvalue(), {})
