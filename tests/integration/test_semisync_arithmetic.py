"""DiLoCo and LocalSGD against the algorithms as published, in one process, with torch's own optimizers."""

import os

import pytest
import torch

from tests.harness import semi_sync

CONSTANT_RATE = {"lr_scheduler.warmup_steps": 0, "lr_scheduler.decay_ratio": 0.0, "optimizer.eps": 1e-3}
HALVES = [["tok_embeddings", "layers.0"], ["layers.1", "norm", "lm_head"]]


class Worker:
    def __init__(self, trainer, number, start, given):
        self.engine = trainer.engine
        self.weights = {name: weight.clone() for name, weight in start.items()}
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), given.lr, (given.beta1, given.beta2), given.eps, given.weight_decay
        )
        sizes = {"max_context_length": 64, "num_tokens_per_microbatch": 128}
        self.batches = iter(
            trainer.config.dataloader.build(dp_world_size=2, dp_rank=number, tokenizer=trainer.tokenizer, **sizes)
        )

    def step(self):
        parameters, batch = dict(self.engine.model_parts[0].named_parameters()), next(self.batches)
        with torch.no_grad():
            for name, weight in self.weights.items():
                parameters[name].to_local().copy_(weight)
        self.engine.forward_backward(
            microbatch_groups=[[batch]],
            global_loss_token_counts=batch.loss_token_counts,
            global_routing_token_counts=batch.routing_token_counts,
        )
        for name, weight in self.weights.items():
            weight.grad = parameters[name].grad.to_local().clone()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimizer.step()


def largest_of(moved, ft):
    """What a replica sends of its outer gradient: the largest values of each 4096, in 32 bits or in 2."""
    flat, sent = torch.cat([each.flatten() for each in moved.values()]), []
    for chunk in torch.nn.functional.pad(flat, (0, -len(flat) % 4096)).split(4096):
        chosen = chunk.abs().argsort(descending=True)[: round(4096 * ft.sync_density)]
        values = chunk[chosen]
        if ft.should_quantize:
            is_high = values.abs() >= values.abs().mean()
            low, high = values[~is_high].abs().mean(), values[is_high].abs().mean()
            magnitudes = low.bfloat16().float() + is_high * (high - low).bfloat16().float()
            values = torch.where(values < 0, -magnitudes, magnitudes)
        sent.append(torch.zeros(4096).index_put_((chosen,), values))
    parts = torch.cat(sent)[: len(flat)].split([each.numel() for each in moved.values()])
    return {name: part.view_as(moved[name]) for name, part in zip(moved, parts, strict=True)}


def reference(argv):
    from tests.hooks import plain_trainer

    trainer, settings = plain_trainer(argv)
    ft, end = settings.fault_tolerance, settings.training.steps
    shared = {name: p.to_local().detach().clone() for name, p in trainer.engine.model_parts[0].named_parameters()}
    workers = [Worker(trainer, number, shared, settings.optimizer) for number in range(2)]
    outer = torch.optim.SGD(shared.values(), ft.outer_lr, ft.outer_momentum, nesterov=ft.outer_nesterov)
    fragments = [[n for n in shared if n.startswith(tuple(half))] for half in HALVES[: ft.num_fragments]]
    fragments, gap = fragments if ft.num_fragments > 1 else [list(shared)], ft.sync_steps // ft.num_fragments
    packs, steps_of_the_slow = ft.sync_density < 1, int(os.environ.get("STEPS_OF_THE_SLOW", gap))
    weights = [gap / (gap + steps_of_the_slow), steps_of_the_slow / (gap + steps_of_the_slow)]
    for step in range(1, end + 1):
        for worker in workers if (step - 1) % gap < steps_of_the_slow else workers[:1]:
            worker.step()
        closing = step == end and (end % ft.sync_steps or packs)
        if closing or (step + ft.fragment_sync_delay) % gap == 0:
            names = list(shared) if closing else fragments[(step - 1) // gap % len(fragments)]
            moved = [{name: shared[name] - worker.weights[name] for name in names} for worker in workers]
            sent = [largest_of(each, ft) for each in moved] if packs and not closing else moved
        if closing or step % gap == 0:
            before = {name: shared[name].clone() for name in names}
            for name in names:
                mean = sum(weight * each[name] for weight, each in zip(weights, sent, strict=True))
                if ft.semi_sync_method == "diloco":
                    shared[name].grad = mean
                else:
                    shared[name] -= mean
            outer.step()
            outer.zero_grad()
            for worker, own in zip(workers, sent, strict=True):
                for name in names:
                    if packs:  # The part that was sent gives way to the outer step, and all else stays.
                        worker.weights[name] += (1 - ft.fragment_update_alpha) * (
                            own[name] - before[name] + shared[name]
                        )
                    else:
                        worker.weights[name].lerp_(shared[name], 1 - ft.fragment_update_alpha)
    torch.save(shared, os.environ["RESULT"])
    os._exit(0)


@pytest.mark.parametrize(
    ("method", "more", "syncs"),
    [
        ("diloco", {"outer_lr": 0.6, "outer_momentum": 0.8}, [4, 8, 12, 14]),
        ("diloco", {"num_fragments": 2, "fragment_sync_delay": 1, "fragment_update_alpha": 0.25}, [*range(2, 15, 2)]),
        ("local_sgd", {}, [4, 8, 12, 14]),
        pytest.param("diloco", {"outer_nesterov": False}, [4, 8, 12, 14], marks=pytest.mark.soak),
    ],
    ids=["diloco", "two fragments with a delay", "local_sgd", "plain momentum"],
)
def test_the_final_checkpoint_is_the_model_that_the_algorithm_gives(new_job, tmp_path, method, more, syncs):
    job = new_job(size=2, settings=semi_sync(method, **more) | CONSTANT_RATE | {"training.steps": 14}).run()
    job.start(entry=reference, environ={"RESULT": str(tmp_path / "expected.pt")}).finish()
    expected, stored = torch.load(tmp_path / "expected.pt"), job.stored(14)
    torch.testing.assert_close({name: stored[name] for name in expected}, expected, rtol=0, atol=2e-5)
    assert [commit.step for commit in job.surviving()] == syncs
    job.assert_valid()


SPARSE = {"sync_density": 1 / 16, "outer_lr": 1.0, "outer_momentum": 0.5}
TWO_BITS = SPARSE | {"should_quantize": True, "sync_bits": 2}
STREAMED = {"num_fragments": 2, "fragment_sync_delay": 1, "fragment_update_alpha": 0.25}


def error_against_the_reference(job, steps, environ=None):
    """As a share of the weights' way in the run's second half. A few values at the edge of a choice may differ."""
    path = job.scratch / "expected.pt"
    job.start(entry=reference, environ={"RESULT": str(path), **(environ or {})}).finish()
    expected, stored, halfway = torch.load(path), job.stored(steps), job.stored(steps // 2)
    distances = (
        torch.cat([(each[name] - expected[name]).flatten() for name in expected]) for each in (stored, halfway)
    )
    error, moved = map(torch.norm, distances)
    return error / moved


@pytest.mark.parametrize(
    "more",
    [TWO_BITS | STREAMED, pytest.param(TWO_BITS, marks=pytest.mark.soak), pytest.param(SPARSE, marks=pytest.mark.soak)],
    ids=["2 bits and two fragments with a delay", "2 bits", "32 bits"],
)
def test_sparse_outer_gradients_give_the_model_that_the_algorithm_gives(new_job, more):
    settings = semi_sync(**more) | CONSTANT_RATE | {"training.steps": 16, "checkpoint.interval": 8}
    job = new_job(size=2, settings=settings).run()
    # The last sync has 8 bits, and that of the reference 32.
    assert error_against_the_reference(job, 16) < (0.02 if "sync_bits" in more else 0.002)
    job.assert_valid()


def cut_short_after(steps):
    """A hook: the replica ends each sync interval after that many inner steps, and is never called sooner."""
    from titan_elastic.protocol.cutoff import Cutoff

    Cutoff.note = lambda self, now, taken, callers: setattr(self, "taken", taken)
    Cutoff.would_miss = lambda self, _: self.taken >= steps


@pytest.mark.soak
@pytest.mark.parametrize("more", [{}, SPARSE], ids=["dense", "sparse"])
def test_a_member_that_brings_fewer_inner_steps_counts_by_its_tokens(new_job, more):
    settings = semi_sync(wait_for_slowest=False, **more) | {"training.steps": 16, "checkpoint.interval": 8}
    job = new_job(size=2, settings=settings | CONSTANT_RATE)
    for replica in [job.start(0, hooks=[(cut_short_after, 4)]), job.start(1, hooks=[(cut_short_after, 1)])]:
        replica.finish()
    assert error_against_the_reference(job, 16, {"STEPS_OF_THE_SLOW": "1"}) < 0.002
    job.assert_valid()


def test_quantised_outer_gradients_keep_the_members_identical_and_close_to_exact(new_job):
    settings = semi_sync(num_fragments=2, fragment_sync_delay=1) | CONSTANT_RATE | {"training.steps": 12}
    exact = new_job("exact", size=3, settings=settings).run().stored(12)
    job = new_job(size=3, settings=settings | {"fault_tolerance.should_quantize": True}).run()
    assert all(len(commit.digests[0]) == 3 for commit in job.surviving())
    job.assert_valid()
    name = "outer.momentum.lm_head.weight"
    assert 0 < (job.stored(12)[name] - exact[name]).norm() < 0.03 * exact[name].norm()
