"""distilgpt2 on Python's documentation, for the comparisons. It needs `transformers`, and `peft` for LoRA."""

from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_stable_opt import OptimizerConfigMixin

NAME, CONTEXT = "distilbert/distilgpt2", 32


def config(lora=False):
    return {
        "optimizer": {"name": "stableadamw", "lr": 3e-3 if lora else 1e-4},
        "scheduler": {"name": "linear_decay_with_warmup", "t_warmup": 2},
    }


class FineTuner(OptimizerConfigMixin, L.LightningModule):
    """Dropout is off, so that runs with other micro-batches differ in nothing else."""

    def __init__(self, optimizer_config, lora=False):
        super().__init__()
        self.optimizer_config = optimizer_config
        self.model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        if lora:
            from peft import LoraConfig, get_peft_model

            self.model = get_peft_model(
                self.model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
            )
        self.train()

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))


def loaders(steps, batch_size):
    text = "\n".join(topics.values())[:200_000]
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, CONTEXT, CONTEXT)
    is_held_out = torch.arange(len(windows)) % (len(windows) // 24) == 0
    train = windows[~is_held_out]
    return DataLoader(train[torch.randperm(len(train))[: steps * batch_size]], batch_size), DataLoader(
        windows[is_held_out], 8
    )
