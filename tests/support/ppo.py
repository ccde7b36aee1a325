"""A tiny policy, reward model and prompts, and PPO written plainly on transformers, one row at a time."""

import torch
import transformers

from megalm.data.rows.dataset import in_epochs
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tasks.rl.ppo.data import RECIPE
from support.finetuning import WORDS, byte_tokenizer, finetune, finetune_run, write_rows
from support.huggingface import our_tensors
from support.models import tiny_model
from support.preferences import CLASSIFIER

OFFSET, NEW, ROWS = 0.3, 6, 8
STOPS = list(range(0, 320, 7))
DATA = f"--init-from policy --train-data rows.jsonl --data-cache-path cache --max-new-tokens {NEW} "
# A large epsilon keeps Adam from blowing rounding noise in tiny gradients up to whole steps.
RUN = (
    f"--global-batch-size {ROWS} --train-iters 3 --lr 2e-3 --lr-decay-style constant --adam-eps 1e-3 --log-interval 1 "
)
FLAGS = DATA + RUN + "--reward-model reward "


def write_world(folder):
    """In the first update every second row ends at once, since its prompt ends in `!`. Those are one replica's."""
    policy = tiny_model("llama", vocab_size=320, eos_token_id=STOPS, bos_token_id=0)
    sizes = dict(vocab_size=320, num_hidden_layers=2, hidden_size=24)
    tiny_model("llama", folder / "reward", CLASSIFIER, seed=1, num_labels=1, score_offset=OFFSET, **sizes)
    tokenizer = byte_tokenizer(folder / "reward")
    with torch.no_grad():
        policy.model.embed_tokens.weight[:, 0] -= 0.3
        policy.model.embed_tokens.weight[tokenizer.vocabulary["!"], 0] = 50
        policy.lm_head.weight[0, 0] = 1.25
    policy.save_pretrained(folder / "policy")
    byte_tokenizer(folder / "policy")
    early = in_epochs(range(1, ROWS, 2), ROWS, seed=1234)
    prompts = [" ".join(WORDS[row : 2 * row + 1]) + "!" * (row in early) for row in range(ROWS)]
    write_rows(folder / "rows.jsonl", [dict(prompt=text, completion="the", row=n) for n, text in enumerate(prompts)])


def ppo_run(flags):
    return finetune_run(flags, RECIPE, PpoSettings)


def ppo(flags, **options):
    return finetune(flags, RECIPE, PpoSettings, **options)


class PlainPpo:
    def __init__(self, tau=0.7, beta=0.05, gamma=1.0, lam=0.95, unfinished=-1.0, whiten=False, value_clip=0.2):
        self.tau, self.beta, self.gamma, self.lam, self.value_clip = tau, beta, gamma, lam, value_clip
        self.unfinished, self.whiten = unfinished, whiten
        self.policy, self.reference = (transformers.AutoModelForCausalLM.from_pretrained("policy") for _ in range(2))
        self.value_model, self.reward_model = (
            getattr(transformers, CLASSIFIER).from_pretrained("reward") for _ in range(2)
        )
        self.optimizer = torch.optim.Adam([*self.policy.parameters(), *self.value_model.parameters()], 2e-3, eps=1e-3)

    def log_probs(self, model, prompt, completion):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        return (logits / self.tau).log_softmax(1)[range(len(completion)), completion]

    def outputs(self, model, prompt, completion):
        """At the prompt's last token and at each of the completion's."""
        hidden = model.model(torch.tensor([prompt + completion])).last_hidden_state
        return model.score(hidden)[0, len(prompt) - 1 :, 0] - OFFSET

    @torch.no_grad()
    def experience(self, texts):
        """[rows, NEW] each, by name."""
        found = {name: torch.zeros(len(texts), NEW) for name in ("old", "rewards", "values", "advantages")}
        acted, valued = torch.zeros(2, len(texts), NEW, dtype=torch.bool)
        for row, text in enumerate(texts):
            last = len(text[1]) - 1
            acted[row, : last + 1] = valued[row, : last + 2] = True
            found["old"][row, : last + 1] = old = self.log_probs(self.policy, *text)
            found["rewards"][row, : last + 1] = -self.beta * (old - self.log_probs(self.reference, *text))
            found["values"][row, : last + 2] = self.outputs(self.value_model, *text)[:NEW]
            scored = text[1][-1] in STOPS or self.unfinished is None
            score = self.outputs(self.reward_model, *text)[-1] if scored else self.unfinished
            found["rewards"][row, min(last + 1, NEW - 1)] += score
        if self.whiten:
            real = found["rewards"][valued]
            found["rewards"][valued] = (real - real.mean()) / (real.var(correction=0) + 1e-8).sqrt() + real.mean()
        carried = 0
        for t in reversed(range(NEW)):
            following = found["values"][:, t + 1] if t < NEW - 1 else 0
            delta = found["rewards"][:, t] + self.gamma * following - found["values"][:, t]
            found["advantages"][:, t] = carried = delta + self.gamma * self.lam * carried
        found["returns"], real = found["advantages"] + found["values"], found["advantages"][acted]
        found["advantages"] = (found["advantages"] - real.mean()) / (real.var(correction=0) + 1e-8).sqrt() * acted
        return found

    def step(self, texts, found, rows):
        """Each token's policy loss and value loss."""
        policy_losses, value_losses = [], []
        for row in rows:
            new, values = self.log_probs(self.policy, *texts[row]), self.outputs(self.value_model, *texts[row])[:NEW]
            ratio, gain = (new - found["old"][row, : len(new)]).exp(), found["advantages"][row, : len(new)]
            policy_losses.append(torch.max(-gain * ratio, -gain * ratio.clamp(0.8, 1.2)))
            old, returns = found["values"][row, : len(values)], found["returns"][row, : len(values)]
            near = old + (values - old).clamp(-self.value_clip, self.value_clip)
            value_losses.append(0.5 * torch.max((values - returns) ** 2, (near - returns) ** 2))
        losses = torch.cat(policy_losses), torch.cat(value_losses)
        self.optimizer.zero_grad()
        (losses[0].mean() + 0.1 * losses[1].mean()).backward()
        self.optimizer.step()
        return [loss.detach() for loss in losses]

    def tensors(self, pick):
        """The policy's and the value model's, in megalm's names."""
        self.value_model.config.tie_word_embeddings = True  # It has no head to list.
        named = [{name: t for (_, name), t in our_tensors(m, pick).items()} for m in (self.policy, self.value_model)]
        return [named[0], named[1] | {"score.weight": pick(self.value_model.score.weight)}]
