# Muon for a transformer's hidden matrices, and AdamW for the rest. Muon needs torch 2.9 or later.
# Try it:  python examples/language_model.py --config configs/muon.yaml
# Every key is described in docs/configuration.md.

optimizers:                     # they step as one; each parameter goes to the first entry that it fits
  hidden:
    match: "blocks.*"
    ndim: 2                     # Muon takes only matrices
    optimizer: {name: muon, lr: 0.02, weight_decay: 0.01}
  rest:                         # embeddings, the head, biases and norms
    optimizer: {name: adamw, lr: 3e-3, betas: [0.9, 0.99], filter_bias_norm_wd: true}

scheduler:                      # for both; an entry may also have its own
  name: warmup_stable_decay
  t_warmup: 0.05dur
  t_decay: 0.4dur
  alpha_f: 0.1

gradient_release: true
