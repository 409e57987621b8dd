"""What the replicas should compute, by one process on the CPU with nothing of the product."""

import torch

from tests.device.model import loss_of, new_model, new_optimizer


def _passes(model, width, step, replicas, ranks):
    model.zero_grad()
    losses = [loss_of(model, width, step, replica, rank) for replica in replicas for rank in range(ranks)]
    (loss := sum(losses) / len(losses)).backward()
    return loss.item()


def synchronous_losses(width, members, ranks):
    """`members` lists the replicas of each step."""
    optimizer, losses = new_optimizer(model := new_model(width)), []
    for step, replicas in enumerate(members, 1):
        losses.append(_passes(model, width, step, replicas, ranks))
        optimizer.step()
    return losses


def diloco_losses(width, replicas, ranks, steps, sync_steps, delay):
    """Gives the mean loss of each interval's last inner step."""
    shared, models = new_model(width), [new_model(width) for _ in range(replicas)]
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    inner, losses = [new_optimizer(model) for model in models], []
    for step in range(1, steps + 1):
        loss = sum(_passes(model, width, step, [number], ranks) for number, model in enumerate(models)) / replicas
        for optimizer in inner:
            optimizer.step()
        if (step + delay) % sync_steps == 0:
            for parameter, *own in zip(*(model.parameters() for model in [shared, *models]), strict=True):
                parameter.grad = (parameter - sum(own) / replicas).detach()
        if step % sync_steps == 0:
            outer.step()
            losses.append(loss)
            for model in models:
                model.load_state_dict(shared.state_dict())
    return losses
