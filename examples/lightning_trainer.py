"""A Lightning `Trainer` and DataModule learn to tell the arms of a spiral apart.

Needs `pip install lightning`. It knows nothing of steepest.

steepest compare --command "python examples/lightning_trainer.py" --score val_loss --minimize -o schedulefree --runs 25
"""

import argparse
import math

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

ARMS = 5


class Spiral(lightning.LightningDataModule):
    def setup(self, stage):
        arms, radii = torch.randint(ARMS, (2500,)), torch.rand(2500)
        angles = 2 * math.pi * (arms / ARMS + radii) + 0.2 * torch.randn(2500)
        points = 3 * torch.view_as_real(torch.polar(radii, angles))
        self.train, self.val = random_split(TensorDataset(points, arms), [0.8, 0.2])

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=64, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=500)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, ARMS))

    def training_step(self, batch, batch_index):
        points, arms = batch
        return nn.functional.cross_entropy(self.network(points), arms)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.training_step(batch, batch_index))

    def on_train_epoch_end(self):
        self.print(f"epoch {self.current_epoch}: val_loss={self.trainer.callback_metrics['val_loss']:.5f}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=8)
    lightning.seed_everything(7)
    trainer = lightning.Trainer(max_epochs=parser.parse_args().epochs, gradient_clip_val=1.0, enable_progress_bar=False)
    trainer.fit(Classifier(), Spiral())
