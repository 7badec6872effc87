"""A tied embedding has one gradient, with autograd's own bits, and `status` counts what was alive."""

import weakref
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from lightning_stable_opt import GradientRelease, StableAdamW
from tests.plugin.harness import QUIET
from tests.plugin.test_exactness import BY_NORM, scaled
from tests.stand_in import device

ROWS, WIDTH = 2048, 32
TABLE = ROWS * WIDTH * 4
TOKENS = torch.tensor([[3, 7, 3, 0, 2047, 3], [7, 0, 3, 9, 3, 3]])
THREE = {"accumulate_grad_batches": 3}

pytestmark = [
    pytest.mark.filterwarnings("ignore:Gradient release is o"),
    pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="it hides the indices"),
]


def with_head(m, hidden, x):
    return F.cross_entropy(F.linear(m.body(hidden).tanh(), m.table).flatten(0, 1).float(), x.flatten())


def plain(m, x, **options):
    return with_head(m, F.embedding(x, m.table, **options), x)


def two_lookups(m, x):
    return with_head(m, m.body(F.embedding(x, m.table)) * F.embedding(x.flip(1).int(), m.table), x)


def chunked_loss(m, x):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=4, chunking_method=None, acc_policy="compact")
    hidden = m.body(F.embedding(x, m.table)).flatten(0, 1).to(m.table.dtype)
    return F.linear_cross_entropy(hidden, m.table, x.flatten(), options=options)


def in_checkpoint(m, x, reentrant):
    return with_head(m, checkpoint(m.body, F.embedding(x, m.table), use_reentrant=reentrant), x)


def shared_with_a_sibling(m, x):
    """The sum's backward gives one tensor to the table and to `twin`, which needs it after the lookup."""
    twin = m.body.bias.expand(ROWS, WIDTH) * 2
    return F.linear(F.embedding(x, m.table), m.table + twin).square().mean()


def hooked_lookup(m, x):
    hidden = F.embedding(x, m.table)
    hidden.grad_fn.register_hook(lambda tables, _: (tables[0].mul_(2),))
    return with_head(m, hidden, x)


# Each loss, and how many tables its backward holds at most.
LOSSES = {
    "repeated tokens": (plain, 1),
    "padding": (partial(plain, padding_idx=3), 1),
    "scaled by frequency": (partial(plain, scale_grad_by_freq=True, padding_idx=-1), 1),
    "scaled embeddings": (lambda m, x: with_head(m, F.embedding(x, m.table) * 4.1, x), 1),
    "two lookups": (two_lookups, 1),
    "two lookups and no head": (
        lambda m, x: m.body(F.embedding(x, m.table) * F.embedding(x, m.table)).sum(),
        1,
    ),
    "two models in a row": (lambda m, x: plain(m, x) + plain(m, x.flip(1)), 2),
    "negative zeros": (lambda m, x: m.body(F.embedding(x, m.table)).sum() + (m.table * -0.0).sum(), 1),
    "chunked loss": (chunked_loss, 1),
    "checkpointing": (partial(in_checkpoint, reentrant=False), 1),
    "reentrant checkpointing": (partial(in_checkpoint, reentrant=True), 1),
    "a lookup in a checkpoint": (lambda m, x: checkpoint(plain, m, x, use_reentrant=False), 2),
    "a hook on the lookup": (hooked_lookup, 2),
    "a gradient with another user": (shared_with_a_sibling, 3),
    "an expanded gradient": (lambda m, x: plain(m, x) + m.table.sum(), 3),
    "no lookup": (lambda m, x: with_head(m, F.linear(m.table.new_ones(2, 6, ROWS) / 9, m.table.T), x), 3),
}


class Tied(pl.LightningModule):
    def __init__(self, loss=plain):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.body = nn.Parameter(torch.randn(ROWS, WIDTH)), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("tokens", TOKENS.clone())
        self.loss, self.sums = loss, []

    def on_train_start(self):
        # A weight's update would hide the sign of a zero.
        self.table.register_post_accumulate_grad_hook(partial(note_bits, self.sums))

    def training_step(self, batch):
        return self.loss(self, (self.tokens + batch % 2) % ROWS)

    def configure_optimizers(self):
        return StableAdamW(self.parameters(), lr=0.1)


def note_bits(sums, param):
    with torch.utils._python_dispatch._disable_current_modes():
        sums.append(param.grad.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())


class Tables(TorchDispatchMode, pl.Callback):
    """The most new tensors of the table's size alive at once, in a backward after the first step."""

    def __init__(self):
        super().__init__()
        self.most, self.alive, self.table = 0, weakref.WeakSet(), None

    def on_before_backward(self, trainer, module, loss):
        self.table = module.table if trainer.global_step else None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in (
            tree_leaves(result) if self.table is not None and torch._C._current_autograd_node() else ()
        ):
            storage = each.untyped_storage() if type(each) is torch.Tensor else None
            if storage is not None and storage.nbytes() >= self.table.nbytes:
                self.alive |= {storage} - {self.table.untyped_storage()}
                self.most = max(self.most, len(self.alive))
        return result


def fit(model, *callbacks, **options):
    trainer = pl.Trainer(**device.placed(QUIET | {"max_steps": 3, "callbacks": [*callbacks]} | options))
    trainer.fit(model, range(9))
    return model


def fit_counting(model, release, **options):
    with Tables() as tables:
        fit(model, release, tables, **options)
    return tables.most


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_has_autograds_bits(name, precision):
    if name == "chunked loss" and not hasattr(F, "linear_cross_entropy"):
        pytest.skip("this torch has no chunked loss")
    loss, tables = LOSSES[name]
    ours, release = Tied(loss), GradientRelease(log_norms=False)
    most = fit_counting(ours, release, precision=precision)
    assert ours.sums == fit(Tied(loss), precision=precision).sums and len(ours.sums) == 3
    assert most == tables == release.status.peak_gradient_bytes // ours.table.nbytes


# The callback's arguments, the Trainer's, and how many tables are alive: accumulation keeps one.
MODES = {
    "deferred": ({}, lambda: BY_NORM, 1),
    "accumulation": ({}, lambda: THREE, 2),
    "deferred, with accumulation": ({}, lambda: BY_NORM | THREE, 2),
    "two passes": ({"two_pass": True}, lambda: BY_NORM, 1),
    "a scaler": ({}, scaled, 1),
    "compressed": ({"exact": False}, lambda: BY_NORM | THREE, 1),
    "one pass": ({"exact": False}, lambda: BY_NORM, 1),
}


@pytest.mark.parametrize("name", MODES)
def test_every_mode(name, monkeypatch):
    arguments, options, tables = MODES[name]
    ours, release = Tied(two_lookups), GradientRelease(log_norms=False, **arguments)
    most = fit_counting(ours, release, **options())
    assert most == tables == release.status.peak_gradient_bytes // TABLE
    monkeypatch.setattr("lightning_stable_opt.backward.graph.is_table", lambda *_: False)
    theirs, release = Tied(two_lookups), GradientRelease(log_norms=False, **arguments)
    assert (
        fit_counting(theirs, release, **options())
        == tables + 2
        == release.status.peak_gradient_bytes // TABLE
    )
    assert ours.sums == theirs.sums and ours.table.equal(theirs.table)


class Manual(Tied):
    def __init__(self, create_graph):
        super().__init__()
        self.automatic_optimization, self.create_graph = False, create_graph

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.optimizers().zero_grad()
        self.manual_backward(loss, create_graph=self.create_graph)
        if self.create_graph:
            self.manual_backward(self.table.grad.square().sum())
        self.optimizers().step()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_manual_backward_without_a_mark(create_graph):
    most = fit_counting(ours := Manual(create_graph), GradientRelease(log_norms=False))
    assert ours.sums == fit(Manual(create_graph)).sums and (most == 1) != create_graph


def test_a_hook_on_the_weight_sees_the_whole_gradient():
    seen = {True: [], False: []}
    for released, calls in seen.items():
        model = Tied(two_lookups)
        model.table.register_hook(lambda grad, calls=calls: calls.append(grad.clone()) or grad * 2)
        fit(model, *[GradientRelease()] * released)
    torch.testing.assert_close(seen[True], seen[False], rtol=0, atol=0)
    assert len(seen[True]) == 3


def test_a_gradient_that_a_hook_has_kept_is_not_written_to():
    def loss(m, x):
        hidden, head = F.embedding(x, m.table), m.table.t()
        head.register_hook(lambda grad: kept.append((grad, grad.clone())))
        return (hidden @ head).square().mean()

    kept = []
    assert fit(Tied(loss), GradientRelease()).sums == fit(Tied(loss)).sums
    assert all(grad.equal(copy) for grad, copy in kept) and len(kept) == 6


def test_status_counts_weights_that_wait_for_an_earlier_use():
    """A network that is called twice holds all its gradients between the two calls' backwards."""

    class Twice(Tied):
        def training_step(self, batch):
            return self.body(self.body(torch.ones(WIDTH, device=self.device))).sum()

    model = Twice()
    model.body = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    model.table = model.body[0].bias
    fit(model, release := GradientRelease())
    assert (
        release.status.peak_gradient_bytes > release.status.gradient_bytes and not release.status.saved_bytes
    )
