"""Checks of a Transformers classifier's training step on mtia, for random and real weights."""

import copy
import time

import torch

import keyrail as kr


def batch_for(model, shape):
    lengths = shape[1] - 2 * torch.arange(shape[0])
    return {
        "input_ids": torch.randint(1, model.config.vocab_size, shape),
        "attention_mask": (torch.arange(shape[1]) < lengths[:, None]).long(),
        "labels": torch.arange(shape[0]) % 2,
    }


def loss_on(device, model, batch):
    loss = model(**{name: x.to(device) for name, x in batch.items()}).loss
    loss.backward()
    return loss


def check_gradients(model, mtia, shape):
    batch, moved = batch_for(model.eval(), shape), copy.deepcopy(model).to(mtia)
    with kr.no_fallback():
        loss = loss_on(mtia, moved, batch)
    torch.testing.assert_close(loss.cpu(), loss_on("cpu", model, batch))
    ours, theirs = (
        {name: x.grad.cpu() for name, x in m.named_parameters()} for m in (moved, model)
    )
    print("greatest error of a gradient:", max((ours[n] - theirs[n]).abs().max() for n in ours))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


def check_only_batch_and_loss_cross(model, mtia, shape):
    batch, model = batch_for(model, shape), model.to(mtia).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
    before = loss_on(mtia, model.eval(), batch).item()
    model.train()
    for _ in range(4):
        kr.transfer_stats("mtia", reset=True)
        start = time.perf_counter()
        with kr.no_fallback():
            optimizer.zero_grad()
            loss = loss_on(mtia, model, batch)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
        moved = kr.transfer_stats("mtia")
        print(f"loss {losses[-1]:.4f} in {time.perf_counter() - start:.2f} s, moving {moved}")
    assert moved["to_device"] == sum(x.nbytes for x in batch.values())
    assert moved["to_host"] == loss.nbytes + 1  # Transformers asks whether there is any padding.
    assert losses[0] != before  # Dropout is on.
    assert loss_on(mtia, model.eval(), batch).item() < before
