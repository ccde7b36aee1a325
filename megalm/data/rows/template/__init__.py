"""Chat templates: rendering that matches transformers, the tokens of assistant turns, and what a template omits."""

from megalm.data.rows.template.chat import ChatTemplate, EncodedChat
from megalm.data.rows.template.dropped import Dropped
from megalm.data.rows.template.prefix import encode_prefix
from megalm.data.rows.template.sources import read_template, special_tokens_of

__all__ = ["ChatTemplate", "Dropped", "EncodedChat", "encode_prefix", "read_template", "special_tokens_of"]
