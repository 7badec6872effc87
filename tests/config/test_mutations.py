"""Whatever is done to a file, the result is a configuration or a ConfigError."""

import copy
import random
from collections import Counter

import pytest
import yaml

from lightning_stable_opt import ConfigError
from lightning_stable_opt.config.check import summarise

SEEDS = [
    """
peak: 1e-3
max_duration: 90_000tok
max_seq_len: 10
global_train_batch_size: 8
optimizer:
  name: decoupled_stableadamw
  lr: ${peak}
  betas: [0.9, 0.99]
  filter_bias_norm_wd: true
  groups:
    - {match: "embed.*", lr_scale: 0.1, name: e}
scheduler: {name: warmup_stable_decay, t_warmup: 0.05dur, t_decay: 1ep, alpha_f: 0.1}
gradient_release: {strict: true, harmless_hooks: [backward]}
grad_norms: {per_layer: 2, prefix: g, spike_threshold: 3}
restart_override: true
""",
    """
optimizer: {name: lars, batch_size: 64, classifier_lr: 1, kwargs: {eta: 0.1, exclude_bias_n_norm: true}}
scheduler: {name: warmup_cosine, warmup_epochs: 2, min_lr: 0, interval: epoch}
""",
    """
optimizer: &a
  class_path: torch.optim.AdamW
  init_args: {lr: 0.1, betas: [0.9, 0.99], fused: false}
lr_scheduler:
  _target_: SequentialLR
  milestones: [2]
  frequency: 1
  schedulers: [{name: LinearLR, total_iters: 2}, {class_path: StepLR, init_args: {step_size: 2}}]
optimizer_in_bwd: true
copy: *a
""",
    """
optimizers:
  hidden:
    match: ["blocks.*"]
    ndim: [2, 4]
    optimizer: {type: SGD, args: {lr: 0.02}}
    scheduler: {scheduler: {_target_: OneCycleLR, max_lr: 1}, interval: step, name: a, strict: false}
  probe: {ndim: 1, optimizer: {name: lars}, lr_scheduler: null}
  rest: {optimizer: {name: adamw, layer_decay: 0.75, layer_stack: blocks}}
scheduler: {name: cosine_inverse_sqrt, t_warmup: 2, t_cooldown: 0.1dur, t_max: 0.5dur, alpha_s: 0.1}
max_duration: 40ba
reset_time: true
skip_spikes: true
""",
    """
defaults: [{scheduler: cosine}, _self_]
train: {lr_warmup_steps: 5, max_norm: 1, accumulate_grad_batches: 2, optimizer_d: {lr: 1}}
model:
  init_args:
    optimizer: {target: torch.optim.Adam, params: {lr: 0.1}}
    lr_scheduler:
      _target_: transformers.get_polynomial_decay_schedule_with_warmup
      num_warmup_steps: 2
      lr_end: 1e-5
""",
    """
_target_: torch.optim.AdamW
lr: 0.1
scheduler: {name: SequentialLR, milestones: [2], schedulers: [{name: LinearLR}, {name: CosineAnnealingLR}]}
""",
    "opt: sgd\nlr: 0.1\nmin_lr: 0.01\nsched: cosine\nepochs: 3\nopt_betas: [0.9, 0.9]\n",
]
TEXTS = [*":-[]{},#&*!|>'\"%@`?\t\n \u00a0\0\u2028é", "${", "${peak}", "${..}", "<<: ", "- ", "---\n"]
VALUES = [None, True, 0, -1, 2, 0.5, 1e299, 10**30, 10**400, float("nan"), float("inf")]
VALUES += ["", "x", "???", "()", "0ep", "9e17ep", "0dur", "${optimizer}", "${", "a.b"]
VALUES += [[], [[]], [None], [1, "a"], [{}], {}, {"name": {}}, {1: 2}]


def mutate_text(text, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text))
        text = text[:start] + rng.choice(["", rng.choice(TEXTS)]) + text[start + rng.choice([0, 1, 8]) :]
    return text


def mutate_value(text, rng):
    tree = yaml.safe_load(text)
    places, pending = [], [tree]
    while pending:
        node = pending.pop()
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                pending.append(node[key])
    node, key = rng.choice(places)
    node[key] = copy.deepcopy(rng.choice(VALUES))
    return yaml.safe_dump(tree)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mutate", [mutate_text, mutate_value])
def test_mutated_yaml(load, mutate):
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(700):
        text = mutate(rng.choice(SEEDS), rng)
        try:
            summarise(load(text.encode()), steps=20, epoch_steps=2)
            outcomes["loaded"] += 1
        except ConfigError as error:
            assert "run.yaml" in str(error)
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"Not a ConfigError, for:\n{text}") from error
    assert min(outcomes["loaded"], outcomes["refused"]) > 30
