import shutil


def score(prompts, completions, **columns):
    shutil.copy("leased/lease.json", "lease.json")
    return [len(text) / 10 for text in completions]
