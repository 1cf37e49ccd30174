"""The Hugging Face models whose speeds on Gaudi are published, on random data: NAME BATCH_SIZE."""

import sys

import torch
import transformers as hf

name, size = sys.argv[1], int(sys.argv[2])
large = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
# The published runs used the plain form of attention.
plain = {"attn_implementation": "eager"}
classes, images = {"labels": torch.zeros(size, dtype=torch.long)}, {"pixel_values": torch.randn(size, 3, 224, 224)}
answers = dict.fromkeys(("start_positions", "end_positions"), classes["labels"])


def tokens(length: int) -> torch.Tensor:
    return torch.randint(5, 30000, (size, length))


if name == "bert-large-384":
    model, batch = hf.BertForQuestionAnswering(hf.BertConfig(**large, **plain)), {"input_ids": tokens(384), **answers}
elif name == "bert-large-128":
    model = hf.BertForSequenceClassification(hf.BertConfig(**large, **plain))
    batch = {"input_ids": tokens(128), **classes}
elif name == "roberta-large-384":
    model = hf.RobertaForQuestionAnswering(hf.RobertaConfig(**large, **plain))
    batch = {"input_ids": tokens(384), **answers}
elif name.startswith("gpt2"):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, **plain))
    batch = dict.fromkeys(("input_ids", "labels"), tokens(1024))
    if name == "gpt2-checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
elif name == "vit-base":
    model, batch = hf.ViTForImageClassification(hf.ViTConfig(num_labels=10, **plain)), images | classes
else:
    config = hf.SwinConfig(embed_dim=128, depths=[2, 2, 18, 2], num_heads=[4, 8, 16, 32], num_labels=10)
    model, batch = hf.SwinForImageClassification(config), images | classes

optimizer = torch.optim.AdamW(model.to("hpu").train().parameters())
for _ in range(3):
    with torch.autocast("hpu", torch.bfloat16):
        loss = model(**{key: value.to("hpu") for key, value in batch.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
