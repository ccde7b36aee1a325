"""Opens exports with plain transformers calls. It is also a script, so that it can run under another transformers."""

import json
import sys
from pathlib import Path

import torch
import transformers

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "there"}]


def check_export(folder):
    """`folder` holds `export`, and `expected.json` with megalm's ids, logits and stop tokens."""
    expected = json.loads((folder / "expected.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "export")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "export").eval()
    texts = expected["texts"]
    assert tokenizer(texts, add_special_tokens=False).input_ids == expected["ids"]
    assert tokenizer.eos_token_id == expected["eos"]
    if transformers.__version__[0] in expected["source_opens_in"]:
        source = transformers.AutoTokenizer.from_pretrained(folder / "source")
        assert tokenizer(texts).input_ids == source(texts).input_ids
        assert tokenizer.chat_template == source.chat_template
    if expected["chat"]:
        assert tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"] == expected["chat"]
        stops = model.generation_config.eos_token_id
        assert tokenizer.convert_tokens_to_ids("<|im_end|>") in (stops if isinstance(stops, list) else [stops])
    inputs = tokenizer(texts[0], return_tensors="pt")
    assert inputs.input_ids[0].tolist() == expected["prompt"]
    logits = torch.tensor(expected["logits"])
    torch.testing.assert_close(model(**inputs).logits[0], logits, atol=1e-5, rtol=1e-5)
    assert model.generate(**inputs, max_new_tokens=2, do_sample=False)[0, len(logits)] == logits[-1].argmax()


if __name__ == "__main__":
    failures = 0
    for name in sys.argv[1:]:
        try:
            check_export(Path(name))
        except Exception as error:
            failures += 1
            print(f"{name}: {error!r}", error.__traceback__.tb_next.tb_lineno)
    print(f"transformers {transformers.__version__}: {len(sys.argv) - 1 - failures} exports passed")
    sys.exit(bool(failures))
