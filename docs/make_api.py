"""Write docs/api.md from the public names' signatures and docstrings: `python docs/make_api.py`."""

import inspect
import re
from pathlib import Path

import minidl as md

HEAD = """# Reference

Made from the docstrings by `python docs/make_api.py`. `md` is `import minidl as md`.

What is named here, and the command line, are public. Where a release changes what they do, the
[changelog](../CHANGELOG.md) gives the upgrade step. All else in the package is internal, except
[`minidl.extend`](tuning.md#a-solver-or-a-device-of-your-own), which is provisional."""
DEVICE_METHODS = ("describe", "synchronize")
# Users are given these, and do not make them.
GIVEN = (md.Tensor, md.Device, md.MinidlError, md.data.Dataset, md.training.Classifier, md.training.Evaluation)


def signature(name, function):
    """Without `self` and annotations, whose text differs between versions of Python."""
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in listed]))
    text = re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text).replace("=Ellipsis", "=...")  # As a user would write them.
    return f"`{name}{text}`"


def methods(cls):
    """The described members that a class adds to its bases'."""
    for name, member in vars(cls).items():
        public = name in DEVICE_METHODS if cls is md.Device else not name.startswith("_")
        if public and inspect.isroutine(getattr(member, "fget", member)) and member.__doc__:
            head = f"`{name}`" if isinstance(member, property) else signature(name, getattr(cls, name))
            yield f"- {head}: {' '.join(member.__doc__.split())}"


def entry(prefix, name, thing):
    parts = [f"### {prefix}.{name}"]
    if thing not in GIVEN:
        parts.append(signature(name, thing))
    parts += [inspect.cleandoc(thing.__doc__ or ""), "\n".join(methods(thing)) if inspect.isclass(thing) else ""]
    return "\n\n".join(filter(None, parts))


def sections(prefix, module):
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    yield f"## {prefix}\n\n{inspect.cleandoc(module.__doc__)}"
    yield from (entry(prefix, name, thing) for name, thing in things.items() if callable(thing))
    for name, thing in things.items():
        if inspect.ismodule(thing):
            yield from sections(name if module is md else f"{prefix}.{name}", thing)


def reference():
    return "\n\n".join([HEAD, *sections("md", md), *sections("md.onnx", md.onnx)]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
