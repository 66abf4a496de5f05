"""An ordinary script for Hugging Face's Trainer."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32
trainer = Trainer(model, arguments, train_dataset=rows)
result = trainer.train()
trainer.save_model()
trainer.save_metrics("train", {"steps": result.global_step, "world": arguments.world_size})
