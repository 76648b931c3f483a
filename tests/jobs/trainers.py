"""Mistakes under Hugging Face's Trainer and Lightning. The argument names a function here."""

import os
import sys
import time

import torch

RANK = int(os.environ["RANK"])


def hang():
    while not os.path.exists("release"):
        time.sleep(0.05)


class Samples(torch.utils.data.Dataset):
    def __init__(self, hangs_at=None):
        self.read, self.hangs_at = 0, hangs_at

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.read += 1
        if (RANK, self.read) == (1, self.hangs_at):
            hang()
        return {"x": torch.ones(4), "labels": torch.ones(1)}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x) - labels).square().mean()}


def _train(samples, evaluation=None, on_step=lambda *_: None, on_save=lambda: None, **options):
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            # As after a resume.
            state.global_step = 100
            print("the job has begun", flush=True)

        def on_step_end(self, args, state, control, **_):
            on_step(state, control)

    class Trainer(transformers.Trainer):
        def _save(self, folder, **_):
            os.makedirs(folder, exist_ok=True)
            on_save()

    settings = {"use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 1, "max_steps": 110}
    settings |= {"per_device_eval_batch_size": 1, "disable_tqdm": True, "report_to": [], "optim": "sgd"}
    arguments = transformers.TrainingArguments("out", **settings, **options)
    Trainer(Net(), arguments, train_dataset=samples, eval_dataset=evaluation, callbacks=[Callback()]).train()
    torch.distributed.barrier()


def trainer_loader():
    _train(Samples(hangs_at=5))


def trainer_evaluation():
    _train(Samples(), Samples(hangs_at=5), eval_strategy="steps", eval_steps=102)


def trainer_uneven():
    def stop_early(state, control):
        control.should_training_stop = (RANK, state.global_step) == (1, 104)

    _train(Samples(), on_step=stop_early, save_strategy="no")


def trainer_saves():
    _train(Samples(), on_save=hang, save_steps=102)


def _fit(samples, logs):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def on_train_start(self):
            print("the job has begun", flush=True)

        def training_step(self, batch, number):
            loss = self.net(**batch)["loss"]
            if logs and number == 3 and self.global_rank == 0:
                self.all_gather(loss.detach())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=9, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(samples))


def lightning_logs_on_rank_0():
    _fit(Samples(), logs=True)


def lightning_loader():
    _fit(Samples(hangs_at=5), logs=False)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
