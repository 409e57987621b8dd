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


def reference(argv):
    from tests.hooks import plain_trainer

    trainer, settings = plain_trainer(argv)
    ft, end = settings.fault_tolerance, settings.training.steps
    shared = {name: p.to_local().detach().clone() for name, p in trainer.engine.model_parts[0].named_parameters()}
    workers = [Worker(trainer, number, shared, settings.optimizer) for number in range(2)]
    outer = torch.optim.SGD(shared.values(), ft.outer_lr, ft.outer_momentum, nesterov=ft.outer_nesterov)
    fragments = [[n for n in shared if n.startswith(tuple(half))] for half in HALVES[: ft.num_fragments]]
    fragments, gap = fragments if ft.num_fragments > 1 else [list(shared)], ft.sync_steps // ft.num_fragments
    for step in range(1, end + 1):
        for worker in workers:
            worker.step()
        closing = step == end and end % ft.sync_steps
        if closing or (step + ft.fragment_sync_delay) % gap == 0:
            names = list(shared) if closing else fragments[(step - 1) // gap % len(fragments)]
            sent = {name: (workers[0].weights[name] + workers[1].weights[name]) / 2 for name in names}
        if closing or step % gap == 0:
            for name, mean in sent.items():
                if ft.semi_sync_method == "diloco":
                    shared[name].grad = shared[name] - mean
                else:
                    shared[name].copy_(mean)
            outer.step()
            outer.zero_grad()
            for worker in workers:
                for name in sent:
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


def test_quantised_outer_gradients_keep_the_members_identical_and_close_to_exact(new_job):
    settings = semi_sync(num_fragments=2, fragment_sync_delay=1) | CONSTANT_RATE | {"training.steps": 12}
    exact = new_job("exact", size=3, settings=settings).run().stored(12)
    job = new_job(size=3, settings=settings | {"fault_tolerance.should_quantize": True}).run()
    assert all(len(commit.digests[0]) == 3 for commit in job.surviving())
    job.assert_valid()
    name = "outer.momentum.lm_head.weight"
    assert 0 < (job.stored(12)[name] - exact[name]).norm() < 0.03 * exact[name].norm()
