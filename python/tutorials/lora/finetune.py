"""Teaches a language model to add, with LoRA and the Hugging Face Trainer. It knows nothing of Gaudi or hpurun."""

import argparse

import peft
import transformers

LENGTH = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", default="adapter")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint in --output")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    sums = [f"{left} plus {right} is {left + right}." for left in range(100) for right in range(100)]
    # With one length for all, a Gaudi compiles each operator once.
    rows = [{"input_ids": ids} for ids in tokenizer(sums, padding="max_length", max_length=LENGTH)["input_ids"]]

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    settings = transformers.TrainingArguments(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        bf16=True,
        save_steps=200,
        dataloader_drop_last=True,
        logging_nan_inf_filter=False,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        model=peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8)),
        args=settings,
        train_dataset=rows,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
