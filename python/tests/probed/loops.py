"""Training loops of many kinds. Each prints, as JSON, the loss of every step and a digest of what it ends with."""

import hashlib
import json
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

STEPS, BATCH = 12, 8
losses, graphs = [], []
torch.manual_seed(int(os.environ.get("RANK", 0)))


def model_and_optimizer(kind=torch.optim.SGD, wrap=lambda model: model):
    model = wrap(nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 1)))
    return model, kind(model.parameters(), lr=0.05)


def loader(batches=STEPS, **options):
    return DataLoader(TensorDataset(torch.randn(batches * BATCH, 4)), BATCH, shuffle=True, **options)


def train(model, optimizer, inputs):
    for batch in inputs:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        # Scripts do change their loss afterwards.
        loss.detach().mul_(100)
    return model


def tensors(steps=STEPS):
    return (torch.randn(BATCH, 4) for _ in range(steps))


def plain():
    return train(*model_and_optimizer(), tensors())


def workers_and_evaluation():
    model, optimizer = model_and_optimizer()
    data, test = loader(STEPS // 3, num_workers=1), DataLoader(torch.randn(60, 4), 20)
    for _ in range(3):
        train(model.train(), optimizer, (batch for (batch,) in data))
        model.eval()
        for batch in test:
            model(batch)
    return model


def accumulation():
    model, optimizer = model_and_optimizer()
    for number, batch in enumerate(tensors(3 * STEPS)):
        loss = model(batch).square().mean() / 3
        loss.backward()
        losses.append(loss.item() + (losses.pop() if number % 3 else 0))
        if number % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


def gan():
    generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
    for_generator, for_critic = (torch.optim.Adam(it.parameters()) for it in (generator, critic))
    for real in tensors():
        parts = []
        for optimizer, passes in ((for_critic, ("real", "fake")), (for_generator, ("generator",))):
            optimizer.zero_grad()
            for name in passes:
                parts.append(critic(real if name == "real" else generator(torch.randn(BATCH, 2))).sigmoid().mean())
                parts[-1].backward()
            optimizer.step()
        losses.append(sum(part.item() for part in parts))
    return generator


class Lookahead(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        self.inner = torch.optim.SGD(weights, lr=lr)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


def wrapper():
    return train(*model_and_optimizer(Lookahead), tensors())


def scaler():
    model, optimizer = model_and_optimizer()
    scaler = torch.amp.GradScaler("cpu")
    for step, batch in enumerate(tensors()):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        scaler.scale(loss).backward()
        if step == 2:
            model[0].weight.grad.fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return model


def closure():
    model, optimizer = model_and_optimizer(torch.optim.LBFGS)
    for batch in tensors():

        def evaluate(batch=batch):
            optimizer.zero_grad()
            loss = torch.utils.checkpoint.checkpoint(model.eval(), batch.requires_grad_(), use_reentrant=True)
            (loss := loss.square().mean()).backward()
            return loss

        losses.append(optimizer.step(evaluate).item())
    return model


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3)

    def forward(self, sequences):
        return self.rnn(sequences)[0]


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.randn(5, 4) for _ in range(STEPS * BATCH))


def sequence_first():
    return train(*model_and_optimizer(wrap=lambda _: Sequences()), (torch.randn(5, BATCH, 4) for _ in range(STEPS)))


def sequence_first_stream():
    data = DataLoader(Stream(), BATCH, collate_fn=lambda examples: torch.stack(examples, 1))
    return train(*model_and_optimizer(wrap=lambda _: Sequences()), data)


def backend(graph, _inputs):
    graphs.append(len(graph.graph.nodes))
    return graph.forward


def compiled():
    return train(*model_and_optimizer(wrap=lambda it: torch.compile(it, backend=backend, fullgraph=True)), tensors())


def compiled_function():
    model, optimizer = model_and_optimizer()
    train(torch.compile(lambda batch: model(batch), backend=backend, fullgraph=True), optimizer, tensors())
    return model


def compiled_step():
    model, optimizer = model_and_optimizer(torch.optim.Adam)

    @torch.compile(backend=backend)
    def step(batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    losses.extend(step(batch).item() for (batch,) in loader())
    return model


def ddp():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return train(*model_and_optimizer(wrap=nn.parallel.DistributedDataParallel), (batch for (batch,) in loader()))


def fsdp():
    import habana_frameworks.torch.distributed.hccl  # noqa: F401
    from torch.distributed.fsdp import FullyShardedDataParallel

    dist.init_process_group("hccl")
    sharded = model_and_optimizer(wrap=lambda it: FullyShardedDataParallel(it, device_id=torch.device("hpu", 0)))
    return train(*sharded, (batch.to("hpu") for (batch,) in loader()))


def report(kind):
    weights = [weight.tolist() for weight in globals()[kind]().parameters()]
    digest = hashlib.sha256(repr([weights, torch.get_rng_state().tolist()]).encode()).hexdigest()
    os.write(1, json.dumps({"losses": losses, "digest": digest, "graphs": graphs}).encode() + b"\n")
    if dist.is_initialized():
        dist.destroy_process_group()


def spawned(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    report("ddp")


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned, nprocs=2)
    elif len(sys.argv) == 2:
        report(sys.argv[1])
    else:
        import torch._dynamo

        for kind in sys.argv[1:]:
            process = multiprocessing.get_context("fork").Process(target=report, args=(kind,))
            process.start()
            process.join()
