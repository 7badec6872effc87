# For a run that clips by norm, accumulates gradients or uses 16-mixed precision, and must still save memory:
#
#     Trainer(gradient_clip_val=1.0, accumulate_grad_batches=4)
#
# Those settings stay on the Trainer. Check this file with: lightning-stable-opt check configs/one_pass.yaml
optimizer:
  name: stableadamw
  lr: 3e-3
  weight_decay: 0.1
  filter_bias_norm_wd: true
scheduler:
  name: cosine_with_warmup
  t_warmup: 0.05dur
  alpha_f: 0.1
gradient_release:
  exact: false                # frees gradients, or keeps them in 8 bits; trains about as well, but not bit for bit
