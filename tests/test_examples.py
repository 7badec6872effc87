"""The examples, as a user starts them, but short."""

import csv
import importlib
import math
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.distributed.launch import free_port, run_together
from tests.support import ROOT, run_python

EXAMPLES = ROOT / "examples"


def score(output):
    return float(re.search(r"Validation \w+: ([\d.]+)", output)[1])


def test_the_language_model_learns_a_users_text(tmp_path):
    (tmp_path / "text.txt").write_text("Grüße aus dem Süden. " * 200, "utf-8")
    arguments = ["optimizer.lr=0.01", "--text", "text.txt", "--steps", "48"]
    output = run_python(EXAMPLES / "language_model.py", *arguments, cwd=tmp_path, OMP_NUM_THREADS="1")
    assert score(output) < 1 and "Back end: numba. Gradient release: on" in output
    assert (
        "gradient_norms/l2_norm"
        in (tmp_path / re.search("Logs: (.*)", output)[1] / "metrics.csv").read_text()
    )


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
@pytest.mark.slow
def test_the_language_model_learns_with_muon_and_adamw(tmp_path):
    (tmp_path / "text.txt").write_text("Grüße aus dem Süden. " * 200, "utf-8")
    arguments = ["--config", ROOT / "configs/muon.yaml", "--text", "text.txt", "--steps", "32"]
    output = run_python(EXAMPLES / "language_model.py", *arguments, cwd=tmp_path, OMP_NUM_THREADS="1")
    assert score(output) < 1 and "Back end: Muon and numba. Gradient release: on" in output


@pytest.mark.slow
def test_the_gan_learns_the_whole_ring(tmp_path):
    output = run_python(EXAMPLES / "gan.py", cwd=tmp_path, OMP_NUM_THREADS="1")
    assert score(output) < 0.2 and "covering 12 of 12" in output and "Gradient release: on" in output


@pytest.mark.slow
def test_the_digits_are_learnt(tmp_path):
    output = run_python(EXAMPLES / "digits.py", "--epochs", "30", cwd=tmp_path, OMP_NUM_THREADS="1")
    assert score(output) > 90 and "Gradient release: on" in output


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.slow
def test_the_distributed_example(strategy, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    launcher = [*torchrun, "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"] if strategy == "fsdp2" else []
    command = [*launcher, EXAMPLES / "distributed.py", "--strategy", strategy, "--steps", "8"]
    codes, output = run_together([command], tmp_path)
    assert codes == [0], output
    assert score(output) < 0.9 * math.log(256) and "Gradient release: on" in output


def table(script, arguments, folder):
    """The rows of the Markdown table that a comparison prints, with the mean for each 'mean (range)'."""
    output = run_python(
        EXAMPLES / script, "--seeds", "1", *arguments.split(), cwd=folder, OMP_NUM_THREADS="1"
    )
    header, _, *rows = (line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("|"))
    assert all(len(row) == len(header) for row in rows), output
    return [[float(cell.split()[0]) if " to " in cell else cell for cell in row] for row in rows]


@pytest.mark.slow
def test_the_large_batch_comparison_finds_the_rate_that_learns(tmp_path):
    rows = table("compare_large_batch.py", "--epochs 6 --batch-sizes 160 --rates 1e-5 1", tmp_path)
    assert [row[:3] for row in rows] == [["160", "SGD", "1"], ["160", "LARS", "1"]]
    assert all(accuracy > 80 for *_, accuracy in rows)


@pytest.mark.slow
def test_every_precision_learns_as_float32_does(tmp_path):
    losses = dict(table("compare_precision.py", "--steps 6", tmp_path))
    assert list(losses)[:7] == [
        "float32",
        "bfloat16",
        "bfloat16, kahan_sum=False",
        "float32, state_dtype=bfloat16",
        "float32, state_dtype=int8",
        "bfloat16, state_dtype=int8",
        "bfloat16, state_dtype=int8, kahan_sum=False",
    ]
    assert losses["float32"] < 0.8 * math.log(256)
    assert list(losses.values())[:7] == pytest.approx([losses["float32"]] * 7, abs=0.05)


@pytest.mark.slow
def test_the_spike_comparison_shows_its_events_and_what_clipping_does(tmp_path):
    rows = table("compare_spikes.py", "--at 30 --after 8 --logs logs", tmp_path)
    peaks = {(event, optimizer): peak for event, optimizer, peak, *_ in rows}
    assert peaks["Three corrupt batches", "StableAdamW"] < peaks["Three corrupt batches", "AdamW"]
    for optimizer in ("StableAdamW", "AdamW"):
        # What the model has learnt is now wrong, so it does worse than a uniform guess.
        assert peaks["A lasting change", optimizer] > math.log(256)
        with open(tmp_path / f"logs/corrupt_{optimizer.lower()}/version_0/metrics.csv") as file:
            shares = [float(row["gradient_norms/clipped_share"] or 0) for row in csv.DictReader(file)]
        assert (max(shares) > 0) == (optimizer == "StableAdamW")


@pytest.mark.slow
def test_the_comparison_of_gradient_spikes(tmp_path):
    arguments = "--gradient-spikes --steps 40 --optimizers SGD --modes Released"
    ((_, _, clean, spiked, saved, *_),) = table("compare_spikes.py", arguments, tmp_path)
    assert saved == pytest.approx(clean, abs=0.03) and not float(spiked) < clean + 1


@pytest.mark.slow
def test_the_comparison_of_one_pass_with_the_ordinary_run(tmp_path):
    arguments = ["--task", "digits", "--seeds", "1", "--steps", "20", "--micro-batches", "4"]
    output = run_python(EXAMPLES / "compare_one_pass.py", *arguments, cwd=tmp_path, OMP_NUM_THREADS="1")
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| 4 |")]
    assert [row[2] == "100%" for row in rows] == [True, False, False]
    for row in rows:
        ordinary, released = (float(cell.split()[0]) for cell in row[3:5])
        assert ordinary != released and abs(released - ordinary) < 0.1 * ordinary < 0.1 * math.log(10)


@pytest.mark.slow
def test_the_comparison_of_compressed_gradients_with_the_ordinary_run(tmp_path):
    arguments = ["--optimizers", "AdamW", "--precisions", "32-true", "--micro-batches", "4"]
    output = run_python(EXAMPLES / "compare_compression.py", *arguments, cwd=tmp_path, OMP_NUM_THREADS="1")
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| AdamW |")]
    assert [row[3] for row in rows] == ["even", "weighted"]
    for ordinary, gap in ([float(cell.split()[0]) for cell in row[4:]] for row in rows):
        assert ordinary < 3 and abs(gap) < 0.005


class LikeHuggingFace(nn.Module):
    """As much of its interface as the example uses, for where transformers is not installed."""

    supports_gradient_checkpointing = True

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4096, 64), nn.Linear(64, 4096, bias=False)
        self.table.weight = self.head.weight
        block = [
            partial(nn.Linear, 64, 1024),
            nn.GELU,
            partial(nn.Linear, 1024, 64),
            partial(nn.LayerNorm, 64),
        ]
        self.layers = nn.ModuleList(nn.Sequential(*(make() for make in block)) for _ in range(8))
        self.run = nn.Module.__call__

    def activation_checkpointing_enable(self, options):
        self.run = partial(checkpoint, **options)

    def get_output_embeddings(self):
        return self.head

    def base_model(self, tokens, use_cache):
        hidden = self.table(tokens)
        for layer in self.layers:
            hidden = hidden + 0.1 * self.run(layer, hidden)
        return SimpleNamespace(last_hidden_state=hidden)


def llama():
    transformers = pytest.importorskip("transformers", "5.27")
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=4096, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="this torch has no chunked loss")
@pytest.mark.filterwarnings("ignore:Gradient release is")
@pytest.mark.parametrize("make", [LikeHuggingFace, llama])
def test_following_the_report_leads_down_to_the_floor(make, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("fit_in_memory")
    monkeypatch.setattr(example, "load", lambda name, dtype: (torch.manual_seed(0), make().to(dtype))[1])
    monkeypatch.setattr(example, "tokenize", lambda name, text: torch.tensor(list(text.encode())))
    labels, expected, results, losses, *_ = zip(*example.ladder("", 384, example.fine_tune), strict=True)
    assert {"bf16-true", "state_dtype=torch.int8", "checkpointing_enable"} < set(labels)
    assert "linear_cross_entropy" in labels and len(set(labels)) == len(labels)
    for before, after, saving in zip(results, results[1:], expected[1:], strict=False):
        assert 0 < (before.peak - after.peak) / 2**20 < 2 * float(saving)
    assert results[-1].peak < 0.35 * results[0].peak
    assert losses == pytest.approx([losses[0]] * len(losses), rel=0.02)

    # The weights of a step's micro-batches add up to their number, which Lightning divides by.
    model, step = example.FineTuner("", example.Settings()), example.documents("", 32)[4:]
    monkeypatch.setattr(model, "log", lambda *_: None)
    outputs = [model.training_step([each[None] for each in document]) for document in step]
    by_token = sum(each["mean_loss"] * each["count"] for each in outputs) / sum(len(each[0]) for each in step)
    torch.testing.assert_close(sum(each["loss"] for each in outputs) / 4, by_token)
