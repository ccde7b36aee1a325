"""Commands from a script: `python examples/sweep.py` compares three learning rates on the demo model."""

import megalm

if __name__ == "__main__":
    losses = {lr: megalm.run("pretrain", lr=lr, train_iters=20).final["eval_loss"] for lr in (1e-3, 3e-3, 1e-2)}
    for lr, loss in losses.items():
        print(f"--lr {lr:g}: validation loss {loss:.3f}")
