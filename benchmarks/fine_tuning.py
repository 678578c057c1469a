"""The held-out accuracy of `minidl train FOLDER --pretrained`, for several seeds."""

import argparse
import statistics
import tempfile
import time

from minidl import training


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a folder of images, such as the ants and bees of PyTorch's tutorial")
    parser.add_argument("--weights", default=True, help="a safetensors file, in place of the download")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument("--target", type=float, default=0.93, help="exit with 1 if the mean is lower")
    given, accuracies = parser.parse_args(), []
    for seed in range(given.seeds):
        with tempfile.TemporaryDirectory() as out:
            start, options = time.perf_counter(), {"device": given.device, "precision": given.precision}
            model = training.fit(
                given.folder, pretrained=given.weights, seed=seed, out=out, verbose=not seed, **options
            )
            accuracies.append(model.evaluate().accuracy)
        print(f"seed {seed}: {accuracies[-1]:.2%} in {time.perf_counter() - start:.0f} s", flush=True)
    print(f"mean: {statistics.mean(accuracies):.2%}, for a target of {given.target:.0%}")
    return statistics.mean(accuracies) < given.target


if __name__ == "__main__":
    raise SystemExit(main())
