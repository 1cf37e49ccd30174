"""Ways to train, or not to, beside an idle card. Each runs in a forked child with a findings folder of its own."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo  # imported once here, and not by each child's optimizer
from hpurun_emulator import settings
from torch import nn

CASES = {}


def case(is_fault):
    return lambda function: CASES.update({function: is_fault})


def card():
    import habana_frameworks.torch  # noqa: F401

    return torch.device("hpu")


def train(model, device="cpu", steps=3, optimizers=None):
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), lr=0.1)]
    for _ in range(steps):
        model(torch.randn(8, 4, device=device)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


@case(is_fault=True)
def never_loads_the_bridge():
    train(nn.Linear(4, 1), steps=1)


@case(is_fault=True)
def touches_the_card():
    stray = nn.Linear(1, 1).to(card())
    stray(torch.zeros(1, device="hpu")).sum().backward()
    train(nn.Linear(4, 1))


@case(is_fault=True)
def a_library_moves_the_model_back():
    train(nn.Linear(4, 1).to(card()).cpu())


@case(is_fault=True)
def updates_its_weights_by_hand():
    weight = torch.randn(4, requires_grad=True)
    for _ in range(3):
        weight.square().sum().backward()
        weight.data -= 0.1 * weight.grad


@case(is_fault=False)
def only_takes_gradients():
    model = nn.Linear(4, 1)
    for _ in range(3):
        model(torch.randn(4, requires_grad=True)).sum().backward()


@case(is_fault=False)
def trains_a_baseline_on_the_cpu_first():
    train(nn.Linear(4, 1))
    train(nn.Linear(4, 1).to(card()), "hpu")


@case(is_fault=False)
def offloads_its_optimizers():
    model, device = nn.Linear(4, 1), card()
    optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in model.parameters()]

    def forward(batch):
        return nn.functional.linear(batch, model.weight.to(device), model.bias.to(device)).cpu()

    train(forward, device, steps=1, optimizers=optimizers)


@case(is_fault=False)
def trains_a_small_head_on_a_frozen_model_on_the_card():
    frozen, head = nn.Linear(4, 16).to(card()).requires_grad_(False), nn.Linear(16, 1)
    train(lambda batch: head(frozen(batch).cpu()), "hpu", optimizers=[torch.optim.SGD(head.parameters(), lr=0.1)])


for function, is_fault in CASES.items():
    state = settings.STATE = Path(function.__name__).absolute()
    if os.fork() == 0:
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.wait()[1] == 0, function.__name__
    log = state / "findings.jsonl"
    rules = [json.loads(line)["rule"] for line in log.read_text().splitlines()] if log.exists() else []
    if ("card-unused" in rules and not (state / "trained-on-card").exists()) != is_fault:
        sys.exit(f"{function.__name__}: {rules}")
