"""Checks each private PyTorch name that the adapters use."""

from unittest import mock

import torch
from private_api_checks import print_results


def count_backward_passes():
    with mock.patch("torch.autograd._engine_run_backward", wraps=torch.autograd._engine_run_backward) as run_backward:
        weight.sum().backward()
        torch.autograd.grad(weight.sum(), weight)
    return run_backward.call_count


weight, saved = torch.nn.Parameter(torch.ones(3)), torch.ones(3)
product, sparse = weight * saved, torch.ones(3).to_sparse()
print_results(
    lambda: count_backward_passes() == 2,
    lambda: torch._C._current_graph_task_id() == -1,
    lambda: torch._C.DisableTorchFunction(),
    lambda: {"set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction"} <= set(dir(torch._C._dynamo.eval_frame)),
    lambda: torch._disable_dynamo,
    lambda: (product._use_count(), saved._use_count()) == (1, 2),
    lambda: weight[:1]._base is weight,
    lambda: "_raw_saved_other" in dir(type(product.grad_fn)),
    lambda: product.grad_fn._raw_saved_other.data.data_ptr() == saved.data_ptr(),
    lambda: list(vars(torch.nn.Sequential(layer := torch.nn.ReLU()))["_modules"].values()) == [layer],
    lambda: sparse._indices().numel() == sparse._values().numel() == 3,
)
