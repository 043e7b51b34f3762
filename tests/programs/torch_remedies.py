"""Leaks on PyTorch and JAX, each with its remedy. Usage: torch_remedies.py CASE"""

import contextlib
import copy
import importlib
import sys

import numpy as np
from remedy_runner import trace_case

torch = jax = importlib.import_module("jax" if "jax" in sys.argv[1] else "torch")


def build_model(width=1000):
    return torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.Tanh(), torch.nn.Linear(width, 64))


def train_model(model, row_count=8):
    model(torch.ones(row_count, 64)).square().mean().backward()


def store_losses(is_fixed):
    model, losses = build_model(), []

    def run_round(index):
        loss = model(torch.ones(2000, 64)).square().mean()
        losses.append(loss.item() if is_fixed else loss)  # the line to change

    return run_round


def carry_state(is_fixed):
    model, hidden = build_model(), torch.ones(2000, 64)

    def run_round(index):
        nonlocal hidden
        hidden = model(hidden.detach() if is_fixed else hidden)  # the line to change

    return run_round


def store_state_dicts(is_fixed):
    model, checkpoints = build_model(16_000), []

    def run_round(index):
        train_model(model)
        del checkpoints[: len(checkpoints) * is_fixed]
        checkpoints.append(copy.deepcopy(model.state_dict()))  # the line to change

    return run_round


def store_modules(is_fixed):
    results = []

    def run_round(index):
        train_model(model := build_model(10_000))
        results.append(index if is_fixed else model)  # the line to change

    return run_round


def register_hooks(is_fixed):
    model = build_model()

    def run_round(index):
        mask = torch.ones(2_000_000)
        handle = model[1].register_forward_hook(lambda *call: call[2] * mask[0])  # the line to change
        train_model(model)
        if is_fixed:
            handle.remove()

    return run_round


def prune_repeatedly(is_fixed):
    from torch.nn.utils import prune

    layer = torch.nn.Linear(1500, 1000)

    def run_round(index):
        if is_fixed and index:
            prune.remove(layer, "weight")
        prune.custom_from_mask(layer, "weight", torch.ones(1000, 1500))  # the line to change

    return run_round


def store_output_on_context(is_fixed):
    class Exponential(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            result = values.exp()
            ctx.save_for_backward(result)
            ctx.result = None if is_fixed else result  # the line to change
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    return lambda index: Exponential.apply(torch.zeros(5_000_000, requires_grad=True)).sum().backward()


def record_profile(is_fixed):
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1) if is_fixed else None
    stack, value = contextlib.ExitStack(), torch.ones(1)
    profiler = stack.enter_context(torch.profiler.profile(schedule=schedule))  # the line to change

    def run_round(index):
        for _ in range(1 if is_fixed and index < 3 else 10_000):
            value.add(1)
        profiler.step()

    return run_round


def update_metric(is_fixed):
    from torchmetrics.regression import SpearmanCorrCoef

    metric = SpearmanCorrCoef()

    def run_round(index):
        metric.update(torch.rand(1_500_000), torch.rand(1_500_000))  # the line to change
        if is_fixed:
            metric.reset()

    return run_round


def predict_with_lightning(is_fixed):
    import lightning

    class Encoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 50_000)

        def forward(self, batch):
            return self.layer(batch)

    trainer, loader = lightning.Trainer(logger=False), torch.utils.data.DataLoader(torch.ones(500, 4), 10)

    def run_round(index):
        if index == 9:
            trainer.predict(Encoder(), loader, return_predictions=not is_fixed)  # the line to change

    return run_round


def evaluate_with_trainer(is_fixed):
    import transformers

    config = transformers.GPT2Config(vocab_size=6000, n_positions=32, n_embd=16, n_layer=1, n_head=1, use_cache=False)
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments("output", report_to=[], use_cpu=True, disable_tqdm=True),
        compute_metrics=lambda prediction: {},
        preprocess_logits_for_metrics=(lambda logits, labels: logits.argmax(-1)) if is_fixed else None,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.zeros(200, 32, dtype=torch.long)]

    def run_round(index):
        if index == 9:
            trainer.evaluate(rows)  # the line to change

    return run_round


def read_shared_strings(is_fixed):
    class Captions(torch.utils.data.Dataset):
        def __init__(self):
            self.captions = [b"%400d" % number for number in range(300_000)]  # the line to change
            if is_fixed:
                self.captions = np.array(self.captions)

        def __getitem__(self, index):
            return len(self.captions[index])

    dataset = Captions()
    options = {"sampler": np.random.default_rng(0).permutation(300_000)[:25_000], "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(dataset, 250, num_workers=1, **options))
    model = build_model()

    def run_round(index):
        for _ in range(10):
            train_model(model, len(next(batches)) * (dataset is not None))

    return run_round


def compute_jax_layers(values, scale=1.0):
    for _ in range(12):
        values = jax.numpy.tanh(values @ values.T @ values) * scale
    return values


def vary_jax_shapes(is_fixed):
    compute = jax.jit(compute_jax_layers)

    def run_round(index):
        for length in range(4 * index, 4 * index + 4):
            compute(np.ones((50 if is_fixed else 2 + length, 4)))  # the line to change

    return run_round


def vary_jax_static_argument(is_fixed):
    compute = jax.jit(compute_jax_layers, static_argnums=() if is_fixed else 1)

    def run_round(index):
        for scale in range(4 * index, 4 * index + 4):
            compute(np.ones((3, 4)), scale + 2.0)  # the line to change

    return run_round


def scan_jax_closures(is_fixed):
    def smooth_values(values):
        return jax.lax.fori_loop(0, 3, lambda _, state: compute_jax_layers(state), values)  # the line to change

    compute = jax.jit(smooth_values) if is_fixed else smooth_values
    return lambda index: [compute(np.ones((3, 4), "float32")) for _ in range(4)]


def store_jax_parameters(is_fixed):
    update = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf + 1, tree))
    parameters, saved_trees = {"kernel": np.ones((2000, 1000), "float32"), "bias": np.ones(1000, "float32")}, []

    def run_round(index):
        nonlocal parameters
        parameters = jax.block_until_ready(update(parameters))
        del saved_trees[: len(saved_trees) * is_fixed]
        saved_trees.append(parameters)  # the line to change

    return run_round


trace_case(globals())
