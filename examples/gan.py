"""Train a small GAN to draw points on a ring, with two optimizers from YAML and gradient release."""

import common
import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_stable_opt import GradientRelease, OptimizerConfigMixin

NOISE, RADIUS = 8, 2.0


def mlp(inputs, outputs, width=64):
    hidden = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class GAN(OptimizerConfigMixin, L.LightningModule):
    def __init__(self, optimizer_config):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator, self.discriminator = mlp(NOISE, 2), mlp(2, 1)

    def forward(self, count):
        return self.generator(torch.randn(count, NOISE, device=self.device))

    def generator_loss(self, real):
        return F.softplus(-self.discriminator(self(len(real)))).mean()

    def discriminator_loss(self, real):
        return (
            F.softplus(-self.discriminator(real)) + F.softplus(self.discriminator(self(len(real))))
        ).mean()

    def training_step(self, real):
        losses = self.generator_loss, self.discriminator_loss
        for optimizer, scheduler, loss_of in zip(
            self.optimizers(), self.lr_schedulers(), losses, strict=True
        ):
            self.toggle_optimizer(optimizer)  # the other network gets no gradients
            optimizer.zero_grad()
            loss = loss_of(real)
            with GradientRelease.releasing(optimizer):
                self.manual_backward(loss)
            optimizer.step()
            scheduler.step()
            self.untoggle_optimizer(optimizer)
            self.log(loss_of.__name__, loss, prog_bar=True)


def main():
    parser = common.parser(__doc__, "gan.yaml")
    parser.add_argument("--steps", type=int, default=400)
    args, config = common.parse(parser)

    L.seed_everything(args.seed, verbose=False)
    ring = RADIUS * F.normalize(torch.randn(args.steps, 128, 2), dim=2) + 0.05 * torch.randn(
        args.steps, 128, 2
    )
    trainer = L.Trainer(
        max_epochs=1,
        devices=1,
        precision=args.precision,
        logger=CSVLogger(args.logs, "gan"),
        log_every_n_steps=min(10, args.steps),
        enable_checkpointing=False,
    )
    trainer.fit(model := GAN(config), DataLoader(ring, batch_size=None))
    with torch.no_grad():
        points = model(2000).float()
    distance = (points.norm(dim=1) - RADIUS).abs().mean()
    twelfths = torch.atan2(*points.T).histc(12, -torch.pi, torch.pi)
    covered = int((twelfths > len(points) / 36).sum())
    common.report(
        trainer, f"Validation distance: {distance:.3f} from the ring, covering {covered} of 12 sectors"
    )


if __name__ == "__main__":
    common.run(main)
