"""PyTorch: eager, as a hand-captured CUDA graph, and under torch.compile."""

import numpy as np
import torch
from torch import nn
from torch._functorch import config as functorch_config

from benchmarks import torch_models, workloads
from benchmarks.contestants import Contestant


def channels_last(row):
    return torch.channels_last_3d if row.axes == 3 else torch.channels_last


def batch_for(row, device, dtype=torch.bfloat16, seed=0):
    images, labels = workloads.batch_for(row, seed)
    if row.reads_text:
        return torch.from_numpy(images).to(device), torch.from_numpy(labels).to(device)
    images = torch.from_numpy(images.view(np.int16)).view(torch.bfloat16)
    return images.to(device, dtype, memory_format=channels_last(row)), torch.from_numpy(labels).to(device)


def optimizer_for(row, model, device):
    if row.is_transformer:
        options = {"weight_decay": workloads.ADAMW_WEIGHT_DECAY, "fused": True, "capturable": device != "cpu"}
        return torch.optim.AdamW(model.parameters(), workloads.ADAMW_LR, **options)
    return torch.optim.SGD(
        model.parameters(), workloads.LR, workloads.MOMENTUM, weight_decay=workloads.WEIGHT_DECAY, fused=True
    )


def build(row, device, compiler, dtype=torch.bfloat16):
    model = torch_models.twin_of(workloads.model_for(row, "cpu"), row)
    images, labels = batch_for(row, device, dtype)
    if not row.training:
        model = torch_models.fold_norms(model).to(dtype).to(memory_format=channels_last(row)).to(device)
        forward = compiler(model)
        return torch.no_grad()(lambda: forward(images))

    model.to(memory_format=channels_last(row)).to(device)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
            norm.num_batches_tracked = None  # counting them is a launch that the others do not make
    optimizer = optimizer_for(row, model, device)
    criterion = compiler(lambda images, labels: nn.functional.cross_entropy(model(images), labels))

    def train():
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
            loss = criterion(images, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def give_way_while_compiling(turn):
    """Compiling needs only the CPU. cuDNN and Triton tune in the first run of what was compiled, within a turn."""

    def compiling(event):
        return event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD")

    def started(event):
        if compiling(event):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            turn.give_way()

    torch._dynamo.on_compile_start(started)
    torch._dynamo.on_compile_end(lambda event: compiling(event) and turn.take())


def compiled(row, device, turn):
    step = build(row, device, lambda function: torch.compile(function, mode="reduce-overhead", dynamic=False))
    give_way_while_compiling(turn)

    def marked():
        torch.compiler.cudagraph_mark_step_begin()
        return step()

    return marked


def captured(step, stream):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay(keep_alive=step):  # a graph holds addresses, and not the weights and inputs that are at them
        graph.replay()
        return result

    return replay


def enter(name, row, device, turn):
    torch.backends.cudnn.benchmark = True
    name, _, budget = name.partition("@")  # "torch-compile@0.5" keeps half of the activations
    if budget:
        functorch_config.activation_memory_budget = float(budget)
    if name == "torch-compile":
        step = compiled(row, device, turn)  # whose first call begins by compiling, and then takes the turn
    else:
        step = build(row, device, lambda function: function)
        turn.take()
    details = {"versions": f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"}
    if device == "cpu":
        step()
        return Contestant(step, lambda: None, lambda: None, details)

    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if name == "torch-graph" else None  # the default stream cannot be captured
    with torch.cuda.stream(stream):
        for _ in range(1 if stream is None else 3):
            step()
    torch.cuda.synchronize()
    # Tuning, with its trial workspaces, is over. Graphs are recorded after this, which is when their memory is counted.
    torch.cuda.reset_peak_memory_stats()
    if name == "torch-graph":
        step = captured(step, stream)
    for _ in range(3):
        step()
    if name == "torch-compile":
        details["graphs_skipped"] = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    return Contestant(step, torch.cuda.synchronize, torch.cuda.max_memory_allocated, details)
