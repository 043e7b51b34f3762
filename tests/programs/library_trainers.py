"""Runs the code in its second argument on a trainer or tuner, named by the first, that retains 8 MB at each step."""

import sys

import numpy as np

import fitprobe

retained = []


def retain_array(*arguments, **keywords):
    retained.append(np.ones(1_000_000))  # the line to change


def create_lightning_objects():
    import lightning
    import torch

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        on_train_epoch_end = retain_array

    trainer = lightning.Trainer(max_epochs=10, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    return {"model": Regressor(), "trainer": trainer, "loader": torch.utils.data.DataLoader(torch.ones(40, 4), 8)}


def create_transformers_objects():
    import torch
    import transformers

    class Retainer(transformers.TrainerCallback):
        on_epoch_end = retain_array

    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=1)
    options = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 10}
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments("output", **options),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.zeros(40, 8, dtype=torch.long)],
        callbacks=[Retainer],
    )
    return {"trainer": trainer}


def create_keras_tuner_objects():
    import keras_tuner

    class Tuner(keras_tuner.RandomSearch):
        def run_trial(self, trial):
            retain_array()
            return trial.hyperparameters.Float("rate", 0, 1)

    return {"tuner": Tuner(max_trials=10)}


exec(sys.argv[2], {"fitprobe": fitprobe, **globals()[f"create_{sys.argv[1]}_objects"]()})
