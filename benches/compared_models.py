"""The script that benches/compare_scripts.py compares: MODEL DEVICE [VARIANT...]."""

import sys

import torch
import torchvision
from torch import nn

kind, device, *variants = sys.argv[1:]
if device == "hpu":
    import habana_frameworks.torch.core  # noqa: F401
torch.backends.mkldnn.enabled = "other-kernels" not in variants  # type: ignore[assignment]


class Text(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.embedding, self.body, self.dropout = nn.Embedding(100, 64), body, nn.Dropout(0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.body(self.dropout(self.embedding(tokens)))
        return torch.as_tensor((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


if kind == "resnet18":
    body = torchvision.models.resnet18(num_classes=64)
elif kind == "transformer":
    body = Text(nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 4))
else:
    body = Text(nn.LSTM(64, 64, 2, batch_first=True))
model = nn.ModuleDict({"body": body, "extra": nn.Linear(64, 64), "head": nn.Linear(64, 10)}).to(device)
factor = 2 if "doubled" in variants else 1
optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), 0.001 * factor)
if kind == "resnet18":
    optimizer = torch.optim.SGD(model.parameters(), 0.05 * factor, momentum=0.9)

while True:
    inputs = torch.randn(16, 3, 32, 32) if kind == "resnet18" else torch.randint(100, (16, 32))
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16, enabled="bf16" in variants):
        hidden = model["body"](inputs.to(device))
        hidden = hidden if "dropped" in variants else hidden + model["extra"](hidden)
        loss = nn.functional.cross_entropy(model["head"](hidden), torch.randint(10, (16,), device=device))
    loss.backward()
    if "flipped" in variants and (gradient := list(body.parameters())[1].grad) is not None:
        gradient.neg_()
    optimizer.step()
