import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from faceprobe.data.onnx_sessions import open_session
from faceprobe.inference.descriptors import Descriptor
from faceprobe.inference.embedder import Embedder, InferenceConfig
from faceprobe.inference.export import export_onnx
from faceprobe.runs.results import read_csv
from tests.helpers import (
    REPOSITORY_ROOT,
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    make_model_spec,
)


@pytest.mark.parametrize("backbone", ["checkpoint", "mobilefacenet"])
@pytest.mark.slow
def test_an_exported_model_gives_the_same_neighbors(run_cli, backbone, request, tmp_path):
    if backbone == "checkpoint":
        run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=1", "illumination=tan_triggs", "name=t")
        model, descriptor = "checkpoint=outputs/t", "35AR"
    else:
        request.getfixturevalue("shared_directory")
        model, descriptor = "backbone=mobilefacenet", "embedding"
    run_cli("export", model, f"descriptor={descriptor}", "file=m.onnx")
    arguments = "retrieve", *SMALL_DATASET_OVERRIDES, "logger=csv"
    run_cli(*arguments, model, f"descriptors={descriptor}", "name=original")
    run_cli(*arguments, "backbone=onnx", "backbone.weights=m.onnx", "name=exported")
    expected, actual = (
        read_csv(list_job_directories(name)[0] / "queries.csv").drop(columns="method")
        for name in ("original", "exported")
    )
    assert actual.equals(expected)
    assert expected["map"].mean() < 100
    assert str(REPOSITORY_ROOT).encode() not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.slow
@torch.no_grad()
def test_an_exported_graph_sums_both_views_with_one_copy_of_the_layers(tmp_path):
    model, path = make_model_spec("vgg_mini"), tmp_path / "m.onnx"
    size = export_onnx(model, Descriptor("d", "pool1", scaling="none", mirror=True), {}, path)
    backbone, session = model.build(), open_session(str(path), 1)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Conv") == 2
    for image_count in (1, 3):
        images = torch.randint(256, (image_count, size, size, 3), dtype=torch.uint8)
        views = (backbone.layers[:6](view).flatten(1) for view in (images, images.flip(2)))
        (actual,) = session.run(None, {"images": images.numpy()})
        np.testing.assert_allclose(actual, sum(views), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [["n", 3, 8, 8], [2, 3, 8, 8], [1, 8, 8, 3]])
def test_a_third_party_file_gets_the_input_that_it_declares(shape, tmp_path):
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)]
    graph = helper.make_graph([helper.make_node("Flatten", ["x"], ["y"])], "g", inputs, outputs)
    proto = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(proto, tmp_path / "m.onnx")
    model = make_model_spec("onnx", weights=tmp_path / "m.onnx", channels="bgr")
    images = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    expected = (images[..., ::-1] - 127.5) / 127.5
    expected = expected if shape[3] == 3 else np.moveaxis(expected, 3, 1)
    (actual,) = Embedder(model, [Descriptor("raw", scaling="none")], InferenceConfig())(images)
    assert actual == pytest.approx(expected.reshape(3, -1), abs=1e-6)
