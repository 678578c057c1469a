"""Published transformers against the `transformers` library, which must be installed: their results, and their speed.

python -m benchmarks.pretrained agree [NAME ...]   # logits and greedy tokens
python -m benchmarks.pretrained decode [NAME]      # tokens a second
python -m benchmarks.pretrained decode --device cuda --dtype bfloat16 --random   # the same, with no download
python -m benchmarks.pretrained embed              # all-MiniLM-L6-v2 at 128 tokens, against ONNX Runtime
"""

import argparse
import statistics
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

import minidl as md
from minidl.devices.cpu import threads

SMOLLM, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
MODELS = [SMOLLM, MINILM, "openai-community/gpt2", "google-bert/bert-base-uncased", "google/vit-base-patch16-224"]
TOLERANCE = 1e-4  # This is relative to the largest logit.
SMOLLM_SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOLLM_SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}


def write_random_smollm(folder):
    """Write a model of SmolLM2-135M's shape, with weights large enough that its tokens depend on the text."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMOLLM_SIZES, tie_word_embeddings=True, initializer_range=0.04)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def peer_of(name, dtype="float32"):
    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    return getattr(transformers, architecture).from_pretrained(name, dtype=getattr(torch, dtype)).eval()


def peers_tokens(peer, tokens, n):
    """Return the prompts with exactly `n` greedy tokens more, from the library's `generate`."""
    peer.generation_config.eos_token_id = None
    tokens = torch.as_tensor(tokens, device=peer.device)
    options = {"max_new_tokens": n, "do_sample": False, "pad_token_id": 0}
    return peer.generate(tokens, attention_mask=torch.ones_like(tokens), **options).cpu().numpy()


def agrees(name, device):
    """Print how far a model's results are from the library's, and return whether that is within rounding."""
    model, peer, generator = md.models.load(name).to_device(device), peer_of(name), np.random.default_rng(0)
    if peer.main_input_name == "pixel_values":
        inputs, kept = {"pixel_values": generator.uniform(-1, 1, (2, *model.input_shape)).astype(np.float32)}, ...
    else:
        kept = np.arange(24) < [[24], [17]]
        inputs = {"input_ids": generator.integers(peer.config.vocab_size, size=kept.shape), "attention_mask": kept * 1}
        if hasattr(peer.config, "type_vocab_size"):
            inputs["token_type_ids"] = generator.integers(2, size=kept.shape)
    found = md.compile(model)(*inputs.values()).numpy()
    expected = peer(**{key: torch.as_tensor(x) for key, x in inputs.items()})[0].numpy()
    error = np.abs(found - expected)[kept if found.ndim == 3 else ...].max() / np.abs(expected).max()
    line, same = f"{name}: largest relative difference {error:.1e}", True
    if isinstance(model, md.models.LanguageModel):
        prompts = [generator.integers(peer.config.vocab_size, size=length).tolist() for length in (40, 7)]
        rows = zip(prompts, model.generate(prompts, 20).numpy(), strict=True)
        same = all(np.array_equal(row[-20:], peers_tokens(peer, [prompt], 20)[0, -20:]) for prompt, row in rows)
        line += f", {'the same' if same else 'OTHER'} greedy tokens"
    print(line, flush=True)
    return error < TOLERANCE and same


def race(contestants, rounds, clock):
    """Return each contestant's median seconds. They take turns, after a first call that is printed but not counted."""
    times = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            start = clock()
            run()
            times[name].append(clock() - start)
    print("first call:", ", ".join(f"{name} {each[0]:.1f} s" for name, each in times.items()))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def decode(name, device, dtype, n, clock):
    model, peer = md.models.load(name).to_device(device).as_type(dtype), peer_of(name, dtype).to(device)
    prompt = np.random.default_rng(0).integers(model.vocabulary, size=(1, 32))
    runs = {"minidl": lambda: model.generate(prompt, n).numpy(), "transformers": lambda: peers_tokens(peer, prompt, n)}
    seconds = race(runs, 3, clock)
    for contestant in runs:
        print(f"{contestant}: {n / seconds[contestant]:.1f} tokens a second in {dtype}, for {n} after a prompt of 32")
    print(f"speed-up: {seconds['transformers'] / seconds['minidl']:.2f}")


def embed(clock):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads.count()
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)
    model, tokens = md.compile(md.models.load(MINILM)), np.random.default_rng(0).integers(30_000, size=(1, 128))
    inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    runs = {
        "minidl": lambda: [model(*inputs.values()).numpy() for _ in range(20)],
        "ONNX Runtime": lambda: [session.run(None, inputs) for _ in range(20)],
    }
    for contestant, seconds in race(runs, 5, clock).items():
        print(f"{contestant}: {1000 * seconds / 20:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["agree", "decode", "embed"])
    parser.add_argument("names", nargs="*", metavar="NAME", help="a model on the hub, or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="for decode")
    parser.add_argument("--random", action="store_true", help="take SmolLM2-135M's shape with random weights")
    parser.add_argument("--tokens", type=int, default=96, help="how many to decode")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with MINIDL_THREADS=1")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    torch.set_grad_enabled(False)
    torch.set_num_threads(threads.count())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if given.random:
            write_random_smollm(folder)
        names = [folder] if given.random else given.names
        if given.job == "agree":
            failures = [name for name in names or MODELS if not agrees(name, given.device)]
            sys.exit(f"These differ: {', '.join(failures)}" if failures else 0)
        elif given.job == "decode":
            decode((names or [SMOLLM])[0], given.device, given.dtype, given.tokens, clock)
        else:
            embed(clock)


if __name__ == "__main__":
    main()
