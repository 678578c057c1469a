"""How far the timed bf16 step is from PyTorch in fp32, beside how far PyTorch's own timed step is.

Each error is relative, in the Euclidean norm. Gradients and logits are those of one batch. The losses are those of
several, all from the same weights: of a single number, which side's is nearer is mostly luck.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

import minidl as md
from benchmarks import report, torch_models, workloads
from benchmarks.contestants.with_torch import batch_for, channels_last
from benchmarks.schedule import ROOT

FP32_PARTS = 4


@torch.no_grad()
def as_if_trained(twin, images):
    """Give the norms values that a wrong kernel could not ignore, as it could ones and zeros.

    Residual branches are damped, and ReLUs more often on than off. Without that, a deep network magnifies rounding
    until any bf16 gradient is as wrong as no gradient, and the comparison could not fail.
    """
    torch.manual_seed(0)
    for layer in twin.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.uniform_(0.5, 1.5)
            layer.momentum = 1.0
    for layer in twin.modules():
        if isinstance(layer, torch_models.ResidualBlock):
            for parameter in (layer.bn3 if layer.bottleneck else layer.bn2).parameters():
                parameter *= 0.25
        elif isinstance(layer, torch_models.ConvNeXtBlock):
            layer.gamma.uniform_(0.1, 0.4)
        elif isinstance(layer, nn.LayerNorm | nn.RMSNorm):
            for name, parameter in layer.named_parameters():
                parameter += torch.empty_like(parameter).uniform_(*(-0.5, 0.5) if name == "weight" else (-0.1, 0.1))
    training = twin.training
    if any(isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d) for layer in twin.modules()):
        twin.train()(images.float())  # for running statistics that fit the data
    twin.train(training)


def with_torch(row, twin, device, bf16, batches):
    def losses_of(images, labels):
        """Yield the shares of the loss. A transformer in fp32 takes its batch in parts, as the whole would not fit."""
        parts = FP32_PARTS if row.is_transformer and not bf16 else 1
        for own_images, own_labels in zip(images.chunk(parts), labels.chunk(parts), strict=True):
            with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
                logits = twin(own_images if bf16 or row.reads_text else own_images.float())
            yield nn.functional.cross_entropy(logits.float(), own_labels) / parts

    images, labels = batch_for(row, device)
    if not twin.training:  # as it is timed: with its norms folded, and all in bf16
        model = torch_models.fold_norms(twin.cpu()).to(images.device, torch.bfloat16) if bf16 else twin
        return {"logits": torch.no_grad()(model)(images if bf16 else images.float()).double().cpu().numpy()}
    twin.zero_grad()
    for loss in losses_of(images, labels):
        loss.backward()
    gradients = [parameter.grad.cpu().numpy().ravel() for parameter in twin.parameters()]
    with torch.no_grad():
        losses = [sum(map(float, losses_of(*batch_for(row, device, seed=seed)))) for seed in range(batches)]
    return {"loss": np.array(losses), "gradients": np.concatenate(gradients, dtype=np.float64)}


def with_minidl(row, model, state, device, batches):
    """The timed step returns no gradients, so they are read from what its first update does to the weights.

    Adam's first update shows only their signs, but its running mean is then a tenth of them.
    """

    def weights():
        return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()], dtype=np.float64)

    def loss_of(seed):
        for variable, values in saved:  # each step changes them
            variable.assign(values)
        return step(*(md.tensor(array, device) for array in workloads.batch_for(row, seed))).item()

    model.load_state_dict(state)
    optimizers, saved = [], [(variable, variable + 0) for variable in model.parameters()]
    step, inputs = workloads.build(row, device, model=model, wrap=lambda made: optimizers.append(made) or made)
    before, result = weights(), step(*inputs).numpy().astype(np.float64)
    if not row.training:
        return {"logits": result}
    if row.is_transformer:
        means = [values.ravel() for name, values in optimizers[0].state_dict().items() if name.startswith("mean.")]
        gradients = 10 * np.concatenate(means, dtype=np.float64)
    else:
        gradients = (before - weights()) / workloads.LR - workloads.WEIGHT_DECAY * before
    return {"loss": np.array([loss_of(seed) for seed in range(batches)]), "gradients": gradients}


def errors(row, device, batches):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    model = workloads.model_for(row, device)
    twin = torch_models.twin_of(model, row).to(memory_format=channels_last(row)).to(device)
    if row.model == "mobilenet_v2":
        model.classifier[0].p = twin.classifier[0].p = 0.0  # the two would drop different values
    as_if_trained(twin, batch_for(row._replace(batch=max(row.batch, 8)), device)[0])
    state = {name: x.cpu().numpy().copy() for name, x in twin.state_dict().items() if "num_batches" not in name}
    exact, theirs = (with_torch(row, twin, device, bf16, batches) for bf16 in (False, True))
    torch.cuda.empty_cache()
    found = {"minidl": with_minidl(row, model, state, device, batches), "torch": theirs}
    return {
        what: {name: float(np.linalg.norm(each[what] - value) / np.linalg.norm(value)) for name, each in found.items()}
        for what, value in exact.items()
    }


def in_own_process(key, arguments):
    """So that a fault on the GPU costs one row."""
    command = [sys.executable, "-m", "benchmarks.accuracy", "--worker", key, "--device", arguments.device]
    command += ["--batches", str(arguments.batches)] + ["--tiny"] * arguments.tiny
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=arguments.timeout)
    except subprocess.TimeoutExpired:
        return {"error": "timed out"}
    if done.returncode:
        return {"error": f"exited with status {done.returncode}\n{done.stderr[-1500:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add, rows = parser.add_argument, [key for key, row in workloads.ROWS.items() if row.model != "lstm"]
    add("--only", nargs="+", choices=rows, default=rows, metavar="ROW", help=f"of {', '.join(rows)}")
    add("--json", metavar="FILE", help="keep the results here, as they arrive")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--tiny", action="store_true", help="use very little data, to check the code")
    add("--batches", type=int, default=64, help="for the losses; with 64, luck moves their ratio by about 15%%")
    add("--jobs", type=int, default=4, help="how many rows run at once; the largest takes about 25 GiB")
    add("--timeout", type=float, default=240, metavar="SECONDS", help="for one row")
    add("--worker", choices=rows, help=argparse.SUPPRESS)
    arguments, results = parser.parse_args(argv), {}
    if arguments.worker:
        row = workloads.ROWS[arguments.worker]
        print(json.dumps(errors(row.tiny() if arguments.tiny else row, arguments.device, arguments.batches)))
        return 0
    print(f"{'':<26}{'minidl':>10}{'PyTorch':>10}{'ratio':>8}", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        measured = pool.map(lambda key: in_own_process(key, arguments), arguments.only)
        for key, result in zip(arguments.only, measured, strict=True):
            results[key] = result
            for what, error in result.items():
                if what != "error":
                    ours, theirs = error["minidl"], error["torch"]
                    error = f"{ours:10.2e}{theirs:10.2e}{ours / theirs if theirs else float('nan'):8.2f}"
                print(f"{key:<15}{what:<11}{error}", flush=True)
            if arguments.json:
                report.save(results, arguments.json)
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
