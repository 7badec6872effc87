# A GAN. Under manual optimization, self.optimizers() gives the entries one by one, in this order.
# Try it:  python examples/gan.py
# Every key is described in docs/configuration.md.

optimizers:
  generator:
    match: "generator.*"
    optimizer: {name: adamw, lr: 8e-3, betas: [0, 0.99], weight_decay: 0}
  discriminator:
    match: "discriminator.*"
    optimizer: {name: adamw, lr: 8e-3, betas: [0, 0.99], weight_decay: 0}

scheduler:                      # each entry gets one, and training_step must step them
  name: linear_decay_with_warmup

gradient_release: true          # for the backwards that training_step marks
