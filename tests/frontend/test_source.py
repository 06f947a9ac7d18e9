import os
import pickle
import zipfile
from contextlib import suppress

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tensmith import ModelError
from tensmith.frontend.external_data import all_tensors
from tensmith.frontend.source import Source, StoredSource, load_source

WEIGHT = np.random.default_rng(0).standard_normal((3, 5), dtype=np.float32)


def model_holding(array=WEIGHT):
    tensor = numpy_helper.from_array(array, "w")
    output = helper.make_tensor_value_info("y", tensor.data_type, array.shape)
    return helper.make_model(
        helper.make_graph([helper.make_node("Identity", ["w"], ["y"])], "g", [], [output], [tensor])
    )


def save_external(folder, array=WEIGHT, location="weights.bin", offset=0):
    """Writes model.onnx, which refers to `location`, and weights.bin."""
    model = model_holding(array)
    tensor = model.graph.initializer[0]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.bin").write_bytes(bytes(offset) + tensor.raw_data)
    for key, value in {"location": location, "offset": offset, "length": len(tensor.raw_data)}.items():
        tensor.external_data.add(key=key, value=str(value))
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def weight_of(source):
    source = load_source(source)
    return source.array(source.proto.graph.initializer[0])


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    model, path = model_holding(), tmp_path / "模型 one.onnx"
    onnx.save(model, path)
    for source in (model, model.SerializeToString(), path, str(path), load_source(path)):
        np.testing.assert_array_equal(weight_of(source), WEIGHT)
    assert model == model_holding()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, bool, ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("offset", [0, 3, 2**21])
def test_external_data_is_read_at_any_type_and_offset(tmp_path, dtype, offset):
    expected = (WEIGHT * 2).astype(dtype)
    source = load_source(save_external(tmp_path, expected, offset=offset))
    found = weight_of(source)
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.astype(np.float64), expected.astype(np.float64))
    assert not source.proto.graph.initializer[0].raw_data


def test_external_data_cannot_be_written_to(tmp_path):
    assert not weight_of(save_external(tmp_path, offset=2**21)).flags.writeable


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (model_holding().SerializeToString()[:50], "truncated or corrupt"),
        (model_holding().SerializeToString()[:2], "truncated or corrupt"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (pickle.dumps({"weight": [1.0]}, protocol=2), "PyTorch checkpoint"),
        (b"<!DOCTYPE html><html></html>", "web page"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=f"m.onnx.*{cause}"):
        load_source(tmp_path / "m.onnx")


def test_every_truncation_is_refused():
    data = model_holding().SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError):
            load_source(data[:length])


def test_what_is_no_model_file_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    cases = [(tmp_path / "m.pt", "PyTorch"), (tmp_path, "folder"), (tmp_path / "no", "does not exist"), (3, '"int"')]
    for source, cause in [*cases, ("hf://owner/repo", "names no file")]:
        with pytest.raises(ModelError, match=cause):
            load_source(source)


def test_missing_or_short_external_data_is_refused_on_loading(tmp_path):
    path = save_external(tmp_path)
    with pytest.raises(ModelError, match="pass the model's path"):
        load_source(path.read_bytes())
    os.truncate(tmp_path / "weights.bin", 59)
    with pytest.raises(ModelError, match="truncated: it has 59 bytes"):
        load_source(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r'weights\.bin" does not exist'):
        load_source(path)


@pytest.fixture
def links(tmp_path):
    with suppress(OSError):
        (tmp_path / "trial").symlink_to(__file__)
    if not (tmp_path / "trial").is_symlink():
        pytest.skip("symbolic links cannot be made: Wine has none, and Windows asks for a privilege")


def test_external_data_stays_inside_the_folder(tmp_path):
    (outside := tmp_path / "private.bin").write_bytes(WEIGHT.tobytes())
    for location in ("../private.bin", os.path.join("..", "private.bin"), str(outside)):
        with pytest.raises(ModelError, match="outside the model's folder"):
            load_source(save_external(tmp_path / "model", location=location))


@pytest.mark.usefixtures("links")
def test_links_do_not_lead_out_of_the_folder(tmp_path):
    outside = tmp_path / "private.bin"
    outside.write_bytes(WEIGHT.tobytes())
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link.bin").symlink_to(outside)
    (tmp_path / "model" / "up").symlink_to(tmp_path)
    for location in ("link.bin", "up/private.bin"):
        with pytest.raises(ModelError, match="outside the model's folder"):
            load_source(save_external(tmp_path / "model", location=location))


@pytest.mark.usefixtures("links")
@pytest.mark.parametrize("store", ["models--owner--repo/blobs", "blobs/ab"])
def test_a_hub_model_arrives_with_its_external_data(tmp_path, monkeypatch, store):
    save_external(tmp_path / "remote")
    snapshot = tmp_path / "models--owner--repo" / "snapshots" / "0123"
    (snapshot / "onnx").mkdir(parents=True)
    stores = {"onnx/model.onnx": "models--owner--repo/blobs", "onnx/weights.bin": store}

    def download(repo, file, revision):
        assert (repo, revision) == ("owner/repo", "v1")
        blob = tmp_path / stores[file] / file.encode().hex()
        blob.parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "remote" / os.path.basename(file)).rename(blob)
        (snapshot / file).symlink_to(blob)
        return str(snapshot / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    np.testing.assert_array_equal(weight_of("hf://owner/repo@v1/onnx/model.onnx"), WEIGHT)


def test_a_tensor_with_too_little_data_is_refused():
    model = model_holding()
    model.graph.initializer[0].dims[0] = 4
    with pytest.raises(ModelError, match='"w" is damaged'):
        weight_of(model)


LARGE = np.random.default_rng(1).standard_normal((700, 501), dtype=np.float32)


def test_large_tensors_are_views_of_the_file_wherever_they_stand():
    tensor, value = numpy_helper.from_array(LARGE, "w"), helper.make_tensor_value_info("w", 1, LARGE.shape)
    branch = helper.make_graph([], "branch", [], [value], [tensor])
    model = model_holding(LARGE)
    model.graph.initializer.append(helper.make_tensor("listed", 1, LARGE.shape, LARGE.ravel().tolist()))
    model.graph.node.append(helper.make_node("Constant", [], ["c"], value=tensor))
    model.graph.node.append(helper.make_node("If", ["flag"], ["z"], then_branch=branch, else_branch=branch))
    source = load_source(model.SerializeToString())
    assert source.proto == model and source.outline.proto.ByteSize() < 1000
    arrays = [source.outline.array(each) for each in all_tensors(source.outline.proto)]
    assert len(arrays) == 5 and not any(array.flags.owndata or array.flags.writeable for array in arrays)
    np.testing.assert_array_equal(arrays, [LARGE] * 5)


def test_a_damaged_large_model_is_read_as_protobuf_reads_it_or_refused():
    data, random = model_holding(LARGE[:20]).SerializeToString(), np.random.default_rng(0)
    start = data.index(LARGE[0].tobytes())
    for place in [*range(start), *range(start + LARGE[:20].nbytes, len(data))]:
        spoiled = data[:place] + bytes([random.integers(256)]) + data[place + 1 :]
        with suppress(ModelError):
            outline = load_source(spoiled).outline
            found = [outline.array(tensor) for tensor in all_tensors(outline.proto)]
            expected = map(numpy_helper.to_array, all_tensors(onnx.ModelProto.FromString(spoiled)))
            assert [a.tobytes() for a in found] == [a.tobytes() for a in expected]


def test_a_model_too_large_to_serialize_is_copied_in_pieces(monkeypatch):
    def refuse(self):
        raise ModelError("the model is over 2 GB")

    monkeypatch.setattr(Source, "serialized", refuse)
    model = model_holding(LARGE)
    assert StoredSource(load_source(model).snapshot()).proto == model


@pytest.mark.parametrize(("spoil", "cause"), [(os.unlink, "vanished"), (lambda path: os.truncate(path, 9), "changed")])
def test_data_that_changes_before_it_is_read_is_refused_and_after_that_does_not_matter(tmp_path, spoil, cause):
    early, late = (load_source(save_external(tmp_path / name, LARGE)) for name in ("early", "late"))
    weight = weight_of(late)
    for name in "early", "late":
        spoil(tmp_path / name / "weights.bin")
    np.testing.assert_array_equal(weight, LARGE)
    with pytest.raises(ModelError, match=f'weights.bin" {cause} while it was being read'):
        weight_of(early)
