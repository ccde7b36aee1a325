"""`megalm data merge`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from megalm.cli.parser import parse
from megalm.config.flags import flag
from megalm.data.preprocess.merge import merge, open_inputs
from megalm.data.pretraining.sources import find_prefixes
from megalm.errors import UserError

ABOUT = "Joins .bin/.idx data sets into PREFIX.bin and PREFIX.idx."


@dataclass(frozen=True)
class MergeFlags:
    """Merge."""

    input: tuple[str, ...] = flag(help=".bin/.idx prefixes to merge, in order; folders and globs are sorted by name")
    output_prefix: str = flag(help="path of the merged data set, without .bin or .idx")
    overwrite: bool = flag(False, "replace an existing data set at --output-prefix")


def main(words: Sequence[str]) -> None:
    flags = parse(MergeFlags, words, "data merge", ABOUT)
    output = os.path.expanduser(flags.output_prefix)
    if os.path.basename(output) in ("", ".", ".."):
        raise UserError(f"--output-prefix needs a file name, as in {os.path.join(output, 'all')}.")
    # Drop duplicates: a shell expands `part*` to both the .bin and the .idx of each prefix.
    prefixes = {os.path.abspath(prefix): prefix for path in flags.input for prefix in find_prefixes(path)}
    files, record = open_inputs(list(prefixes.values()), output, flags.overwrite)
    tokens = sum(file.token_count for file in files)
    with tqdm(total=tokens, unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
        merge(files, record, output, bar.update)
    print(f"{sum(file.count for file in files):,} documents, {tokens:,} tokens from {len(files):,} data sets")
    if record is None:
        print("Not every input records its tokenizer, so training on the result needs the tokenizer flags.")
    print(f"--data-path {output}")
