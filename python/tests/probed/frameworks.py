"""Six steps of two batches each, with an evaluation between. Prints the losses that the framework itself knows."""

import json
import sys

import torch


def trainer():
    import transformers

    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (64, 8))]
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=6,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        report_to=[],
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data
    )
    trainer.train()
    return trainer.state.global_step, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def lightning():
    import pytorch_lightning

    losses = []

    class Model(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.layer(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = pytorch_lightning.Trainer(
        max_epochs=2, accumulate_grad_batches=2, enable_progress_bar=False, logger=False
    )
    trainer.fit(Model(), *(torch.utils.data.DataLoader(torch.randn(24, 4), size) for size in (4, 12)))
    return trainer.global_step, [(a + b) / 2 for a, b in zip(losses[::2], losses[1::2], strict=True)]


steps, losses = globals()[sys.argv[1]]()
print("\n" + json.dumps({"steps": steps, "losses": losses}))
