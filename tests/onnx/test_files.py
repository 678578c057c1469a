"""Files that are damaged, unsupported, or claim too much."""

import contextlib
import tracemalloc

import numpy as np
import onnx
import pytest

import minidl as md
from minidl import layers
from minidl.support.errors import FileError
from tests.onnx.support import model_of, saved
from tests.support.arrays import assert_close, normal
from tests.support.systems import needs_posix

WEIGHT = normal(4, 3)
PRODUCT = "(float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder" / "model.onnx"


def refusal(model, path):
    """The message, which names the file and comes before any large allocation."""
    saved(model, path)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match=path.name) as caught:
            md.onnx.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    return str(caught.value)


def test_all_that_is_missing_is_listed_at_once(path):
    text = """(float[1, 1, 4, 4, 4] x, string[2] s) => (float[1] y) {
        a = Det(x) b = Det(a) c = own.Fancy(b) d = Conv<kernel_shape = [1, 1, 1]>(c, c)
        e, at = BatchNormalization(d, d, d, d, d) f = Cast<to = 8>(at) unused = HannWindow(f) y = Multinomial(f) }"""
    listed = "BatchNormalization with the output running_mean; Cast with to=STRING; Det; Multinomial; own.Fancy"
    assert f"lacks: {listed}; tensors of STRING." in refusal(model_of(text), path)
    assert "Add of opset 6" in refusal(model_of("(float[1] x) => (float[1] y) { y = Add(x, x) }", opset=6), path)


@pytest.mark.parametrize(
    "body, message",
    [
        ("y = MatMul(w, x)", "do not fit each other: in the MatMul node"),
        ("y = Relu(nothing)", "lacks an input"),
        ("y = Relu(z) z = Relu(y)", "out of order"),
        ("z = Relu(x)", "nothing computes its output 'y'"),
        ("y = MatMul(x)", "damaged"),
        ("y = Concat(x, x)", "axis"),
        ("y = Gather<axis = 7>(x, huge)", "axis 7"),
        ("y = ConstantOfShape(huge)", "limit is 2 GiB"),
        ("y = Expand(one, huge)", "limit is 2 GiB"),
        ("n = ReduceProd<keepdims = 0>(huge) y = Range(one, n, one)", "limit is 2 GiB"),
        ('y = Resize(x, "", "", huge)', "limit is 16,777,216"),
        ('p = Concat<axis = 0>(huge, huge) y = Pad<mode = "wrap">(x, p)', "limit is 16,384"),
    ],
)
def test_a_graph_that_makes_no_sense_is_refused_on_loading(body, message, path):
    constants = {"w": WEIGHT, "huge": np.array([2**23, 2**23]), "one": np.array(1)}
    assert message in refusal(model_of(f"(float[1, 4] x) => (float[1, 3] y) {{ {body} }}", **constants), path)


@pytest.mark.parametrize(
    "dims, message",
    [((4, 4), "does not hold"), ((2**30, 3), "does not hold"), ((2**40, 2**40), "64 GiB"), ((-4, -3), "negative")],
)
def test_a_tensor_that_is_not_as_large_as_it_claims(dims, message, path):
    model = model_of(PRODUCT, w=WEIGHT)
    model.graph.initializer[0].dims[:] = dims
    assert message in refusal(model, path)


def with_functions(count, calls):
    """Each function calls the next, and the last is Relu."""
    head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    bodies = [f"t = own.f{calls(n)}(a) b = own.f{calls(n)}(t)" for n in range(count)] + ["b = Relu(a)"]
    functions = " ".join(f"{head} f{n} (a) => (b) {{ {body} }}" for n, body in enumerate(bodies))
    return model_of(f"(float[n] x) => (float[n] y) {{ y = own.f0(x) }} {functions}")


def test_a_models_own_functions_are_expanded_within_a_limit(path):
    model = md.onnx.load(saved(with_functions(3, lambda n: n + 1), path)).to_device("reference")
    assert_close(model(np.float32([-1, 2])), [0, 2])
    assert "200,000 nodes" in refusal(with_functions(60, lambda n: n + 1), path)
    assert "calls itself" in refusal(with_functions(2, lambda n: 1 - n), path)


def external(**entries):
    model = model_of(PRODUCT, w=WEIGHT)
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def test_external_data_is_read_from_the_files_folder(path):
    (path.parent / "data").mkdir()
    (path.parent / "data" / "w.bin").write_bytes(b"12345" + WEIGHT.tobytes())
    model = md.onnx.load(saved(external(location="data/w.bin", offset=5, length=48), path))
    assert_close(model.state_dict()["w"], WEIGHT, 0)
    with pytest.raises(FileError, match=r"onnx\.load"):
        md.onnx.backend.prepare(external(location="data/w.bin"))


@needs_posix
def test_external_data_is_read_from_nowhere_else(path):
    outside = path.parent.parent / "w.bin"
    for file in (outside, path.parent / "w.bin"):
        file.write_bytes(WEIGHT.tobytes())
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "up").symlink_to(outside.parent)
    for location in ("../w.bin", "../folder/w.bin", outside, path.parent / "w.bin", "link.bin", "up/w.bin"):
        assert "only from the model's own folder" in refusal(external(location=location), path)


@pytest.fixture
def snapshot(tmp_path):
    """The folder `onnx` of a model in the Hugging Face cache, with the model's file and a link to its blobs."""
    (folder := tmp_path / "hub/models--owner--name/snapshots/0123abcd/onnx").mkdir(parents=True)
    (blobs := tmp_path / "hub/models--owner--name/blobs").mkdir()
    saved(external(location="model.onnx_data"), blobs / "aa")
    for name, blob in (("model.onnx", "aa"), ("model.onnx_data", "bb")):
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    return folder


@needs_posix
@pytest.mark.parametrize(
    "place, loads",
    [
        ("hub/models--owner--name/blobs/bb", True),
        (f"hub/blobs/cc/{'c' * 64}", True),
        ("hub/models--owner--other/blobs/bb", False),
        ("hub/models--owner--name/refs/main", False),
        ("hub/blobs/cc/token", False),
        (f"blobs/cc/{'c' * 64}", False),
        ("token", False),
    ],
)
def test_in_the_hugging_face_cache_a_link_may_lead_only_to_the_models_blobs(snapshot, tmp_path, place, loads):
    (file := tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(WEIGHT.tobytes())
    if not (blob := snapshot.parents[2] / "blobs/bb").exists():
        blob.symlink_to(file)
    if loads:
        assert_close(md.onnx.load(snapshot / "model.onnx").state_dict()["w"], WEIGHT, 0)
    else:
        with pytest.raises(FileError, match="only from the model's own folder"):
            md.onnx.load(snapshot / "model.onnx")


@needs_posix
def test_the_cache_opens_no_other_way_out(snapshot, tmp_path):
    (blobs := snapshot.parents[2] / "blobs").joinpath("bb").write_bytes(WEIGHT.tobytes())
    assert "own folder" in refusal(external(location="../../../blobs/bb"), snapshot / "other.onnx")
    blobs.symlink_to(blobs.rename(tmp_path / "private"))
    with pytest.raises(FileError, match="own folder"):
        md.onnx.load(snapshot / "model.onnx")


def test_constant_nodes_keep_to_the_folder_and_count_towards_the_limit(path):
    def in_constants(count, dims, location):
        names = [f"c{n}" for n in range(count)]
        (tensor,) = external(location=location).graph.initializer
        tensor.dims[:] = dims
        model = model_of(f"() => (y) {{ y = Sum({', '.join(names)}) }}")
        for name in names:
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
        return model

    assert "own folder" in refusal(in_constants(1, WEIGHT.shape, "../w.bin"), path)
    assert "at most 64 GiB" in refusal(in_constants(65, [2**28], "w.bin"), path)


@pytest.mark.parametrize("far", [2**29, 2**31 - 1, 2**31, 2**62])
@pytest.mark.parametrize("node", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_a_tiny_file_with_huge_strides_and_padding_is_refused(node, far, path):
    window, weight = ("", ", w") if "Conv" in node else (f"kernel_shape = [{2 * far - 1}, 1],", "")
    attributes = f"{window} strides = [{far}, 1], pads = [{far - 1}, 0, {far - 1}, 0]"
    text = f"(float[1, 1, 4, 8] x) => (y) {{ y = {node}<{attributes}>(x{weight}) }}"
    assert "do not fit" in refusal(model_of(text, w=np.ones((1, 1, 1, 1), "float32")), path)


@pytest.mark.parametrize(
    "entries, message",
    [
        ({"location": "gone.bin"}, "is missing"),
        ({}, "is missing"),
        ({"location": "w.bin", "offset": 1}, "does not hold the 48 bytes"),
        ({"location": "w.bin", "offset": -1}, "does not hold the 48 bytes"),
        ({"location": "w.bin", "length": 2**40}, "does not hold the 48 bytes"),
        ({"location": "w.bin", "offset": "first"}, "damaged"),
    ],
)
def test_external_data_that_does_not_match(entries, message, path):
    (path.parent / "w.bin").write_bytes(WEIGHT.tobytes())
    assert message in refusal(external(**entries), path)


def test_what_is_not_an_onnx_file(path):
    for content in (b"", b"some text", b"\x80\x04\x95 a pickle"):
        path.write_bytes(content)
        with pytest.raises(FileError, match="not an ONNX"):
            md.onnx.load(path)
    for wrong in (path.parent, path.with_name("gone.onnx")):
        with pytest.raises(FileError, match="no such file"):
            md.onnx.load(wrong)


def test_a_file_cut_short_or_with_a_changed_byte_never_fails_obscurely(path):
    model = layers.Sequential(layers.Convolution(1, 1), layers.BatchNorm(), layers.MaxPooling(2), layers.Flatten())
    md.onnx.export(model, (1, 2, 2), path)
    whole, generator = path.read_bytes(), np.random.default_rng(0)
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(FileError):
            md.onnx.load(path)
    for position, byte in generator.integers((len(whole), 256), size=(600, 2)):
        path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        with contextlib.suppress(FileError):  # a name or a weight may have changed, which leaves a sound model
            assert isinstance(md.onnx.load(path), layers.Layer)
