"""An image classifier in Lightning, from a bucket and to a bucket. Kill it, and run it again.

    python train.py s3://bucket/flowers s3://bucket/runs/flowers

The data has a folder of JPEG files for each class. It needs `pip install '.[lightning,vision]'`.
"""

import argparse

import lightning
import torch
import torchvision
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torchvision.transforms import v2

import torchbucket as tb
from torchbucket.integrations.lightning import CheckpointIO, ExactResume


class Decode:
    def __init__(self, *steps):
        self.steps = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

    def __call__(self, item):
        return self.steps(tb.open_image(item)), item.label


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.save_hyperparameters()
        self.net = torchvision.models.resnet18(num_classes=len(classes))

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        is_right = self.net(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", is_right.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    parser.add_argument("output")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    options = parser.parse_args()

    lightning.seed_everything(0)
    data = tb.ObjectDataset.from_prefix(options.data, include="*.{jpg,jpeg}")
    train, valid = data.split(0.8, 0.2)
    train.transform = Decode(v2.RandomResizedCrop(options.size), v2.RandomHorizontalFlip())
    valid.transform = Decode(v2.Resize(options.size), v2.CenterCrop(options.size))
    reading = {"global_batch_size": options.batch_size, "num_workers": 2}

    plugin = CheckpointIO()  # first, so that the callbacks and the logger reach the bucket
    best = ModelCheckpoint(options.output, monitor="accuracy", mode="max", save_last=False)
    every = options.save_every
    last = ModelCheckpoint(options.output, every_n_train_steps=every, save_top_k=0, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=options.epochs,
        plugins=[plugin],
        callbacks=[best, last, ExactResume()],
        logger=CSVLogger(options.output, "logs"),
    )
    trainer.fit(
        Classifier(data.classes),
        tb.Loader(train, shuffle=True, **reading),
        tb.Loader(valid, **reading),
        ckpt_path="last",
    )
    print(f"The best model is {best.best_model_path}")


if __name__ == "__main__":
    main()
