"""An ordinary script for Lightning."""

import json
import sys
from pathlib import Path

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return (self.layer(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


trainer = lightning.Trainer(max_epochs=1, strategy="ddp", devices=1, num_nodes=2, logger=False)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.randn(32, 1), batch_size=8))
trainer.save_checkpoint(Path(sys.argv[1], "line.ckpt"))
if trainer.is_global_zero:
    facts = {"steps": trainer.global_step, "world": trainer.world_size}
    Path(sys.argv[1], "metrics.json").write_text(json.dumps(facts))
