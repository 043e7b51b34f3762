"""Two workers that leak 240 MB in total. Usage: worker_job.py LIBRARY START_METHOD"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import worker_tasks
from worker_tasks import ITEM_BYTES, TASK_COUNT, load_item

import fitprobe

LIBRARY, START_METHOD = sys.argv[1:]

if LIBRARY == "keras":
    import keras
    import numpy as np

    class Clips(keras.utils.PyDataset):
        def __init__(self):
            super().__init__(workers=2, use_multiprocessing=True, max_queue_size=2)
            self.decoded = {}

        def __len__(self):
            return TASK_COUNT

        def __getitem__(self, index):
            self.decoded[index] = np.ones(ITEM_BYTES, "uint8")  # stores in keras
            time.sleep(0.1)
            return np.ones((2, 4), "float32"), np.ones(2, "float32")


if LIBRARY == "torch":
    import torch

    class Frames(torch.utils.data.Dataset):
        def __init__(self):
            self.tensors = {}

        def __len__(self):
            return TASK_COUNT

        def __getitem__(self, index):
            self.tensors[index] = torch.ones(ITEM_BYTES, dtype=torch.uint8)  # stores in torch
            time.sleep(0.1)
            return index


def run_trial():
    outputs = []
    for _ in range(TASK_COUNT // 2):
        outputs.append(b"x" * ITEM_BYTES)  # stores in the script
        time.sleep(0.1)


def run_processes(target, *arguments):
    workers = [multiprocessing.Process(target=target, args=arguments) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0


def run_workers():
    if LIBRARY == "process":
        run_processes(worker_tasks.load_items)
    elif LIBRARY == "small-objects":
        run_processes(worker_tasks.load_items, worker_tasks.load_small_objects)
    elif LIBRARY == "imports":
        for index in range(30):
            Path(f"large_module_{index}.py").write_text("import time\ntable = b'x' * 5_000_000\ntime.sleep(0.05)\n")
        run_processes(worker_tasks.import_modules, str(Path.cwd()))
    elif LIBRARY == "pool":
        with multiprocessing.Pool(2) as pool:
            pool.map(load_item, range(TASK_COUNT), chunksize=1)
    elif LIBRARY == "executor":
        with ProcessPoolExecutor(2) as executor:
            list(executor.map(load_item, range(TASK_COUNT)))
    elif LIBRARY == "joblib":
        from joblib import Parallel, delayed

        Parallel(n_jobs=2, batch_size=1)(delayed(load_item)(index) for index in range(TASK_COUNT))
    elif LIBRARY == "joblib-script":
        from joblib import Parallel, delayed

        Parallel(n_jobs=2)(delayed(run_trial)() for _ in range(2))
    elif LIBRARY == "keras":
        dataset = Clips()
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(dataset, verbose=0)
    elif LIBRARY == "torch":
        dataset = Frames()
        list(torch.utils.data.DataLoader(dataset, num_workers=2))


if __name__ == "__main__":
    if START_METHOD != "loky":
        multiprocessing.set_start_method(START_METHOD)
    if LIBRARY == "executor":  # with the fork server already running
        run_processes(int)
    with fitprobe.trace(print_report=False):
        run_workers()
