"""vitproof.Objective in a LightningModule: `fit(timm_model, dataset)`, where `dataset` yields normalized images."""

import lightning
import torch
from torch.utils.data import DataLoader

import vitproof


class ClassifierModule(lightning.LightningModule):
    def __init__(self, model, lr):
        super().__init__()
        self.objective = vitproof.Objective(model, recipe="negative")
        self.lr = lr

    def training_step(self, batch):
        output = self.objective(*batch)
        self.log_dict(output.terms, prog_bar=True)
        return output.loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def fit(model, dataset, epochs=3, lr=1e-4):
    trainer = lightning.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False)
    trainer.fit(ClassifierModule(model, lr), DataLoader(dataset, batch_size=16, shuffle=True))
