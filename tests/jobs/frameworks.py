"""Two ranks under a framework that starts them itself. Rank 1 hangs until a file named `release` appears."""

import os
import sys
import time

import torch

RELEASE = os.path.abspath("release")


def load_batch(rank, step):
    while (rank, step) == (1, 3) and not os.path.exists(RELEASE):
        time.sleep(0.02)
    return torch.ones(4)


def train(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        model(load_batch(rank, step)).sum().backward()
        optimizer.step()


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, _, step):
            return self.layer(load_batch(self.global_rank, step)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=6, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(range(100)))


def ray():
    import ray
    from ray.train import RunConfig, ScalingConfig, get_context
    from ray.train.torch import TorchTrainer, prepare_model

    def on_worker():
        train(prepare_model(torch.nn.Linear(4, 1)), get_context().get_world_rank())

    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
    storage = RunConfig(storage_path=os.path.abspath("ray"))
    TorchTrainer(on_worker, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    train(accelerator.prepare(torch.nn.Linear(4, 1)), accelerator.process_index)


def deepspeed():
    """Builds one of its extensions before init_process_group, as its CPU accelerator does."""
    import deepspeed

    deepspeed.init_distributed("gloo")
    model = torch.nn.Linear(4, 1)
    settings = {"train_micro_batch_size_per_gpu": 1}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    for _ in range(3):
        engine.backward(engine(torch.ones(4)).sum())
        engine.step()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
