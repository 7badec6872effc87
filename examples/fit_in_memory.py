"""Fine-tune SmolLM2-135M as scripts usually do, then follow MemoryReport's first advice until none is left.

It needs transformers 5.27 and torch 2.13, and downloads the model (270 MB) on first use.
"""

import argparse
import importlib.util
import multiprocessing
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import NamedTuple

import common  # noqa: F401  (quiets two warnings)
import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, MemoryReport, StableAdamW

MICRO_BATCHES, IGNORED = 4, -100
ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


class Settings(NamedTuple):
    optimizer: str = "torch"
    release: dict | None = None
    state_dtype: torch.dtype | None = None
    kahan_sum: bool | None = None
    bfloat16: bool = False
    checkpointing: bool = False
    chunked_loss: bool = False


# Words of the report's advice, and the change that it asks for.
CHANGES = {
    "GradientRelease()": {"release": {}},
    "GradientRelease(exact=False)": {"release": {"exact": False}},
    "bf16-true": {"bfloat16": True, "optimizer": "ours"},
    "state_dtype=torch.int8": {"state_dtype": torch.int8, "optimizer": "ours"},
    "kahan_sum=False": {"kahan_sum": False},
    "checkpointing_enable": {"checkpointing": True},
    "linear_cross_entropy": {"chunked_loss": True},
}
WITHOUT_US = Settings(bfloat16=True, checkpointing=True, chunked_loss=True)


def load(name, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def tokenize(name, text):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]


class FineTuner(L.LightningModule):
    def __init__(self, name, settings):
        super().__init__()
        dtype = torch.bfloat16 if settings.bfloat16 else torch.float32
        self.settings, self.model = settings, load(name, dtype).train()
        if settings.checkpointing:
            self.model.activation_checkpointing_enable({"use_reentrant": False})

    def mean_loss(self, tokens, targets):
        hidden = self.model.base_model(tokens, use_cache=False).last_hidden_state.flatten(0, -2)
        head, targets = self.model.get_output_embeddings(), targets.flatten()
        if not self.settings.chunked_loss:
            return F.cross_entropy(head(hidden).float(), targets)
        options = torch.nn.LinearCrossEntropyOptions(
            batch_chunk_size=128, chunking_method=None, acc_policy="compact"
        )
        return F.linear_cross_entropy(hidden, head.weight, targets, options=options)

    def training_step(self, batch):
        tokens, targets, tokens_in_step = batch
        mean, count = self.mean_loss(tokens, targets), (targets != IGNORED).sum()
        self.log("loss", mean)
        # Every token of the step weighs the same. Lightning divides by the number of micro-batches.
        loss = mean * (count / tokens_in_step.sum() * MICRO_BATCHES)
        return {"loss": loss, "mean_loss": mean.detach(), "count": count}

    def configure_optimizers(self):
        if self.settings.optimizer == "torch":
            return torch.optim.AdamW(self.parameters(), **ADAMW, fused=True)
        if self.settings.optimizer == "bitsandbytes":
            import bitsandbytes

            return bitsandbytes.optim.AdamW8bit(self.parameters(), **ADAMW)
        state = {"state_dtype": self.settings.state_dtype, "kahan_sum": self.settings.kahan_sum}
        return StableAdamW(self.parameters(), **ADAMW, update_clipping=False, **state)


def documents(name, longest):
    """Two steps' worth. Only the last is long: it alone sets the peak, and many CPUs are slow in bfloat16."""
    text = "\n".join(topics.values())[: 20 * longest + 2000]
    tokens = tokenize(name, text)
    lengths = [*range(6, 5 + 2 * MICRO_BATCHES), longest]
    pieces = tokens[: sum(lengths) + len(lengths)].split([length + 1 for length in lengths])
    in_step = torch.tensor(lengths).view(-1, MICRO_BATCHES).sum(1).repeat_interleave(MICRO_BATCHES)
    return [(piece[:-1], piece[1:], total) for piece, total in zip(pieces, in_step, strict=True)]


def peak_so_far():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def fine_tune(name, longest, settings):
    """Returns the report's result, the last loss, and the process's peak before the model and at the end."""
    data, report = documents(name, longest), MemoryReport()
    trainer = L.Trainer(
        max_epochs=1,
        devices=1,
        accumulate_grad_batches=MICRO_BATCHES,
        gradient_clip_val=1.0,
        precision="bf16-true" if settings.bfloat16 else "32-true",
        callbacks=[report] if settings.release is None else [report, GradientRelease(**settings.release)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    before = peak_so_far()
    trainer.fit(FineTuner(name, settings), DataLoader(data))
    return report.result, float(trainer.callback_metrics["loss"]), before, peak_so_far()


def in_new_process(*arguments):
    """A process's peak never falls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fine_tune, *arguments).result()


def ladder(name, longest, run=in_new_process):
    """Each row: the change, the saving that the report expected of it, and what `fine_tune` returned."""
    settings, label, expected = Settings(), "torch's fused AdamW", ""
    while True:
        yield label, expected, *(outcome := run(name, longest, settings))
        found = ((words, text) for text in outcome[0].advice for words in CHANGES if words in text)
        label, text = next(found, (None, ""))
        if label is None:
            return
        expected = text.removeprefix("Save about ").partition(" MiB")[0]
        settings = settings._replace(**CHANGES[label])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--tokens", type=int, default=512, help="of the longest document")
    args = parser.parse_args()

    # glibc would otherwise keep freed tensors for reuse, and they would still count as resident.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", "65536")
    rows = list(ladder(args.model, args.tokens))
    for peer in ["torch", *["bitsandbytes"] * bool(importlib.util.find_spec("bitsandbytes"))]:
        outcome = in_new_process(args.model, args.tokens, WITHOUT_US._replace(optimizer=peer))
        rows.append((f"Without this package: {peer}", "", *outcome))
    print(
        "| Change | Expected saving | Tensors | Process's rise | Process's peak | Loss |\n" + "|---" * 6 + "|"
    )
    for label, expected, result, loss, before, after in rows:
        sizes = " | ".join(f"{size / 2**20:,.0f}" for size in (result.peak, after - before, after))
        print(f"| {label} | {expected} | {sizes} | {loss:.3f} |")


if __name__ == "__main__":
    main()
