import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from torchbucket.integrations.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(2, 1)
        self.steps_taken = 0

    def training_step(self, batch):
        self.steps_taken += 1
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


@pytest.mark.parametrize("scheme", ["bos", "s3"])
def test_a_trainer_saves_prunes_and_resumes(server, config, tmp_path, scheme):
    def fit(folder, epochs, resume=None):
        trainer = lightning.Trainer(
            plugins=[CheckpointIO(config)],
            callbacks=[ModelCheckpoint(f"{scheme}://bucket/{folder}", save_last=True)],
            max_epochs=epochs,
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            default_root_dir=tmp_path,
        )
        batches = torch.utils.data.DataLoader(torch.arange(8.0).reshape(4, 2), 2)
        trainer.fit(model := Model(), batches, ckpt_path=resume)
        return model

    fit("run", 2)
    assert server.keys() == ["run/epoch=1-step=4.ckpt", "run/last.ckpt"]
    resumed = fit("run", 3, f"{scheme}://bucket/run/last.ckpt")
    assert resumed.steps_taken == 2
    assert torch.equal(resumed.layer.weight, fit("unbroken", 3).layer.weight)
    assert list(tmp_path.iterdir()) == []
