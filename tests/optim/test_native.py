from megalm.config.settings import LossScaleFlags
from megalm.data.batch import pack
from megalm.optim.loss_scale import LossScale
from megalm.optim.zero import FlatBucket
from megalm.tasks.pretrain.task import NextToken
from megalm.training.step import train_step
from support.training import build_model, on_ranks, random_examples, run_of

WIDE = "--arch llama --num-layers 4 --hidden-size 512 --ffn-hidden-size 2304 --vocab-size 211 "


def events_of_two_steps(run):
    model, events = build_model(run), []
    for name in ("start_reduction", "wait"):
        plain = getattr(FlatBucket, name)

        def noted(bucket, name=name, plain=plain):
            if name != "wait" or bucket.pending:
                events.append(
                    (name, min(bucket.layout.units) if bucket.layout.optimizer_group == "matrices" else "norms")
                )
            plain(bucket)

        setattr(FlatBucket, name, noted)
    for number, layer in model.backend.module.layers.items():
        layer.register_forward_pre_hook(lambda *_, number=number: events.append(("forward", number)))
        layer.mlp.register_full_backward_pre_hook(lambda *_, number=number: events.append(("backward", number)))
    for step in (1, 2):
        events.clear()
        train_step(model, NextToken(32), [pack(random_examples(1), model.mesh)] * 2, [1.0], step, 1e-3)
    return events


def test_reductions_overlap_the_last_backward_pass_and_gathers_the_next_forward_pass():
    events, other = on_ranks(run_of(WIDE + "--dp 2"), events_of_two_steps)
    assert events == other
    assert events.index(("forward", "1")) < events.index(("wait", "layers.2")) < events.index(("forward", "2"))
    backward = [at for at, event in enumerate(events) if event == ("backward", "2")]
    assert backward[0] < events.index(("start_reduction", "layers.3")) < backward[1]


def state_bytes(run):
    return sum(bucket.state["exp_avg"].nbytes for bucket in build_model(run).backend.buckets)


def test_zero_1_shards_the_state_over_dp_and_cp():
    whole = on_ranks(run_of(WIDE + "--num-layers 1"), state_bytes)[0]
    assert all(
        abs(4 * part / whole - 1) < 1e-3
        for part in on_ranks(run_of(WIDE + "--num-layers 1 --dp 2 --cp 2"), state_bytes)
    )


def many_micro_batches(run):
    model = build_model(run)
    batch, norms = pack(random_examples(1, longest=8), model.mesh), []
    for count in (1, 256):
        norms.append(float(train_step(model, NextToken(32), [batch] * count, [float(count)], 1, 0.0).grad_norm))
    return norms


def test_bf16_gradients_are_summed_in_fp32():
    run = run_of("--arch llama --num-layers 1 --hidden-size 16 --vocab-size 211 --bf16")
    one, many = on_ranks(run, many_micro_batches)[0]
    assert abs(many / one - 1) < 1e-5


def test_the_dynamic_scale():
    flags, scale, values = LossScaleFlags(loss_scale_window=2, min_loss_scale=2), LossScale(8), []
    for overflow in (1, 1, 1, 1, 0, 0, 1, 0, 1):
        scale = scale.after(bool(overflow), flags)
        values.append(scale.value)
    assert values == [8, 4, 2, 2, 2, 4, 4, 4, 2]
    assert LossScale(12).after(True, LossScaleFlags(loss_scale=12)).value == 12
