"""A script with no seed of its own, with dropout, shuffling and noise drawn on its device, and faults to order."""

import sys

import torch
from torch import nn

device, fault = sys.argv[1], (sys.argv[2:] or [""])[0]
if device == "hpu":
    import habana_frameworks.torch.core as htcore

    fault = ""


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 16, 3, padding=1)
        self.norm = nn.BatchNorm1d(16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.extra = nn.Linear(16, 16, device=device)
        self.head = nn.Linear(16, 3)

    def forward(self, inputs):
        hidden = self.block(self.norm(self.conv(inputs)).relu().transpose(1, 2)).mean(1)
        return self.head(hidden if fault == "dropped" else hidden + self.extra(hidden))


model = Model().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.002 if fault == "doubled" else 0.001)
data = torch.utils.data.TensorDataset(torch.randn(320, 1, 12), torch.randint(3, (320,)))
for step, (inputs, labels) in enumerate(torch.utils.data.DataLoader(data, 16, shuffle=True), 1):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16, enabled=device == "hpu" and "bf16" in sys.argv):
        inputs = inputs.to(device)
        loss = nn.functional.cross_entropy(model(inputs + 0.1 * torch.randn_like(inputs)), labels.to(device))
    loss.backward()
    if fault == "flipped" and step >= 4:
        model.block.linear1.weight.grad.neg_()
    optimizer.step()
    if device == "hpu":
        htcore.mark_step()
    torch.save(model.state_dict(), "model.pt")
