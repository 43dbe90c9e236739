"""`program load`: its options, and folders in the layout of Triton's model repository."""

import dataclasses
import json
import secrets
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
import pytest

from convserve.cli.main import run_app
from convserve.cli.triton_config import read_config
from convserve.server.programs.used_shapes import UsedShapes
from tests.support.docs import ROOT, code_blocks
from tests.support.oracle import relative_error

X = np.random.default_rng(0).standard_normal((2, 3, 6, 5)).astype("f4")
TENSORS = """
input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, -1, -1 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 4, -1, -1 ] } ]
"""
CONFIG = f"""\
# Café classifier
platform: "onnxruntime_onnx"
max_batch_size : 8  # as measured
{TENSORS}
instance_group [ {{ count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] }}, {{ kind: KIND_CPU }} ]
dynamic_batching {{ preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }}
optimization {{ execution_accelerators {{ gpu_execution_accelerator [ {{
  name : "tensorrt"
  parameters {{ key: "max_workspace_size_bytes" value: "1073741824" }}
}} ] }} }}
parameters [ {{ key: "intra_op_thread_count" value: {{ string_value: "0" }} }} ]
model_warmup [ {{
  name: "zeros"
  batch_size: 2
  inputs {{ key: "x" value: {{ data_type: TYPE_FP32 dims: [ 3, 7, 9 ] zero_data: true }} }}
}} ]
"""
TWO_INPUTS = "(float[N,3,H,W] image, float[N,1,H,W] mask) => (float[N,4,H,W] y) { x = Mul(image, mask) y = Conv(x, w) }"


def weights(seed):
    return np.random.default_rng(seed).standard_normal((4, 3, 1, 1)).astype("f4")


def write_model(path, seed=1, graph="(float[N,3,H,W] x) => (float[N,4,H,W] y) { y = Conv(x, w) }", **saving):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> net {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(seed), "w"))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, format="protobuf", **saving)


def write(path, content=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def write_folder(folder, config=None, versions=(1,)):
    """Each version's weights have its number as their seed."""
    for version in versions:
        write_model(f"{folder}/{version}/model.onnx", int(version))
    if config is not None:
        write(f"{folder}/config.pbtxt", config)


def warmup(dims, batch_size=1):
    sample = f'inputs {{ key: "x" value {{ dims: {dims} }} }}'
    return f'model_warmup {{ name: "s" batch_size: {batch_size} {sample} }}\n'


def assert_computes(server, name, seed):
    expected = np.einsum("nchw,kc->nkhw", X.astype("f8"), weights(seed)[:, :, 0, 0])
    assert relative_error(server.client.program(name)(X), expected) < 1e-5


def warmed(server, name):
    return {each.inputs for each in UsedShapes(server.state_dir).read(name) if each.is_named}


class Result(NamedTuple):
    failed: bool
    output: str
    errors: list[str]


@pytest.fixture
def name():
    return f"m{secrets.token_hex(4)}"


@pytest.fixture
def run(server, tmp_path, monkeypatch, capsys):
    """Runs `convserve program` in an empty folder, and removes the programs that it loaded afterwards."""
    monkeypatch.chdir(tmp_path)
    before = {each.name for each in server.client.programs()}

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["convserve", "program", *arguments, "--address", server.address])
        with pytest.raises(SystemExit) as end:
            run_app()
        output, errors = capsys.readouterr()
        errors += end.value.code if isinstance(end.value.code, str) else ""
        return Result(bool(end.value.code), output, [line.removeprefix("convserve: ") for line in errors.splitlines()])

    yield run
    # Other test processes share the state folder, so only programs named after this test's files are removed.
    ours = {path.stem for path in tmp_path.rglob("*")} | {f"{path.name}-fp16" for path in tmp_path.rglob("*")}
    for each in ours & {each.name for each in server.client.programs()} - before:
        server.client.remove_program(each)


def test_file_with_max_batch_and_warm(server, run, name):
    write_model(f"{name}.onnx")
    loaded = run("load", f"{name}.onnx", "--max-batch", "4", "--warm", "1x3x8x8", "--warm", "2,3,6,5", "--json")
    info = server.client.program(name).info
    assert loaded == (False, json.dumps(dataclasses.asdict(info), indent=2) + "\n", [])
    assert (info.max_batch, info.tuning) == (4, "background")
    assert warmed(server, name) == {((1, 3, 8, 8),), ((2, 3, 6, 5),)}
    assert_computes(server, name, 1)
    headings, *rows = map(str.split, run("list").output.splitlines())
    assert headings == ["name", "version", "dtype", "inputs", "outputs", "weights", "loaded", "owner", "max_batch"]
    assert [row[-1] for row in rows if row[0] == name] == ["4"]


def test_repository_loads_its_onnx_models_and_names_the_others(server, run, name):
    write_folder(f"repo/{name}", CONFIG, versions=(9, 10, "011"))
    write_model(f"repo/{name}-big/1/model.onnx/model.onnx", 3, save_as_external_data=True, size_threshold=0)
    write("repo/engine/config.pbtxt", 'platform: "tensorrt_plan"')
    write("repo/script/1/model.py")
    for stray in (".git/1/x", ".DS_Store", "README.md", "__MACOSX/x", f"{name}/labels.txt", f"{name}/warmup/raw"):
        write(f"repo/{stray}")
    failed, output, errors = run("load", "repo")
    assert failed
    assert errors == [
        "engine is not loaded: its platform is 'tensorrt_plan'; only ONNX models ('onnxruntime_onnx') can be loaded",
        f"{name}: the folder 011 is ignored: a version's name is a number without leading zeros",
        "script is not loaded: repo/script/1 has no model.onnx, only model.py; only ONNX models can be loaded",
        "2 of 4 models failed to load: engine, script",
    ]
    assert [line.split()[-2:] for line in output.splitlines()] == [
        ["max_batch", "file"],
        ["8", f"repo/{name}/10/model.onnx"],
        ["32", f"repo/{name}-big/1/model.onnx/model.onnx"],
    ]
    assert warmed(server, name) == {((2, 3, 7, 9),)}
    assert_computes(server, name, 10)
    assert_computes(server, f"{name}-big", 3)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["1x3x4x4+1x1x4x4", "mask=1,1,4,4+image=1,3,4,4", "image = 1x3x4x4 + mask = 1x1x4x4"])
def test_warm_with_several_inputs(server, run, name, text):
    write_model(f"{name}.onnx", graph=TWO_INPUTS)
    assert not run("load", f"{name}.onnx", "--warm", text).failed
    assert warmed(server, name) == {((1, 3, 4, 4), (1, 1, 4, 4))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--warm=", "write a shape like"),
        ("--warm=Nx3x4x4", "write a shape like"),
        ("--warm=1x3x4x4+", "write a shape like"),
        ("--warm=image=1x3x4x4+1x1x4x4", "write a shape like"),
        ("--warm=image=1x3x4x4,mask=1x1x4x4", "write a shape like"),
        ("--warm=image=1x3x4x4+image=2x3x4x4", "names an input twice"),
        ("--warm=image=1x3x4x4+msk=1x1x4x4", "takes image, mask, but warm names image, msk"),
        ("--warm=1x5x4x4+1x1x4x4", "does not fit"),
        ("--max-batch=0", "max_batch is 0"),
    ],
)
def test_bad_option_leaves_the_earlier_version(server, run, name, option, cause):
    write_model(f"{name}.onnx")
    run("load", f"{name}.onnx")
    write_model(f"{name}.onnx", 2, TWO_INPUTS)
    failed, output, (error,) = run("load", f"{name}.onnx", option)
    assert (failed, output, cause in error) == (True, "", True), error
    assert_computes(server, name, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "version", "warning"),
    [
        ("latest { num_versions: 1 }", 10, None),
        ("latest { num_versions: 2 }", 10, "selects 2 versions, but a program has one; only 10 is loaded"),
        ("all {}", 10, "selects 3 versions, but a program has one; only 10 is loaded"),
        ("specific { versions: 0 }", 0, None),
        ("specific { versions: [2, 0] }", 2, "selects 2 versions, but a program has one; only 2 is loaded"),
        ("specific { versions: [2, 11] }", 2, "names versions that have no folder: 11"),
    ],
)
def test_version_policy(server, run, name, policy, version, warning):
    write_folder(name, f"version_policy: {{ {policy} }}", versions=(0, 2, 10))
    failed, _, errors = run("load", name)
    assert (failed, errors) == (False, [f"{name}: version_policy {warning}"] if warning else [])
    assert_computes(server, name, version)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inside", "path", "version"),
    [("", "{}/", 2), ("{}", ".", 2), ("{}/1", "..", 2), ("", "{}/1", 1), ("{}", "1", 1), ("{}/1", ".", 1)],
)
def test_folder_of_a_model_or_a_version(server, run, name, monkeypatch, inside, path, version):
    write(f"{name}/config.pbtxt", 'default_model_filename: "net.onnx" max_batch_size: 3')
    for each in (1, 2):
        write_model(f"{name}/{each}/net.onnx", each)
        write_model(f"{name}/{each}/model.onnx", 7)
    monkeypatch.chdir(inside.format(name) or ".")
    printed = json.loads(run("load", path.format(name), "--json").output)
    assert (printed["name"], printed["max_batch"]) == (name, 3)
    assert_computes(server, name, version)


@pytest.mark.slow
def test_models_named_by_a_number_or_a_link(server, run, name):
    number = str(10**9 + secrets.randbelow(10**9))
    write_folder(f"repo/{number}", versions=(4,))
    write_folder("elsewhere", versions=(5,))
    Path("repo", name).symlink_to("../elsewhere")
    failed, output, errors = run("load", "repo", "--json")
    assert (failed, [each["name"] for each in json.loads(output)], errors) == (False, [number, name], [])
    assert_computes(server, number, 4)
    assert_computes(server, name, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "max_batch", "shapes", "warning"),
    [
        ("", 32, [], None),
        ("max_batch_size: 0", 1, [], None),
        ("max_batch_size: 5000", 32, [], "max_batch_size is ignored"),
        (TENSORS + warmup([2, 3, 4, 4]), 1, [(2, 3, 4, 4)], None),
        ("max_batch_size: 4" + TENSORS + warmup([3, 4, 4], 3) * 40, 4, [(3, 3, 4, 4)], None),
        (warmup([3, 4, 4], 2), 32, [(2, 3, 4, 4)], None),
        (warmup([2, 3, 4, 4]), 32, [(2, 3, 4, 4)], None),
        (warmup([3, 4, 4], 0), 32, [], "has no batch_size"),
        (
            "".join(warmup([3, 2, 2], size) for size in range(1, 35)),
            32,
            [(size, 3, 2, 2) for size in range(1, 33)],
            "only the first 32",
        ),
        (
            'max_batch_size: 4 input { name: "x" dims: [6, -1] reshape { shape: [3, 2, -1] } }' + warmup([6, 5], 2),
            4,
            [(2, 3, 2, 5)],
            "reshape is ignored: input 'x' has the model's shape, ?x3x?x?",
        ),
    ],
    ids=range(10),
)
def test_batching_and_warmup_of_a_config(server, run, name, config, max_batch, shapes, warning):
    write_folder(name, config)
    failed, _, errors = run("load", name, "--tuning", "off")
    assert (failed, [warning in each for each in errors]) == (False, [True] if warning else []), errors
    assert server.client.program(name).info.max_batch == max_batch
    assert warmed(server, name) == {(each,) for each in shapes}


@pytest.mark.slow
def test_options_override_the_config(server, run, name):
    write_folder(f"repo/{name}", f'name: "{name}"\n{CONFIG}')
    options = ["--name", f"{name}-fp16", "--dtype", "float16", "--max-batch", "1", "--warm", "1x3x4x4"]
    failed, _, errors = run("load", "repo", *options)
    info = server.client.program(f"{name}-fp16").info
    assert (failed, errors, info.dtype, info.max_batch) == (False, [], "float16", 1)
    assert warmed(server, info.name) == {((1, 3, 4, 4),)}
    write_folder("repo/second")
    assert run("load", "repo", *options).errors == ["--name is for one model, but repo has 2; name one model's folder"]
    assert len(run("load", "repo", "--tuning", "soon").errors) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ('name: "other"', "the name 'other' in config.pbtxt is ignored"),
        ("sequence_batching {}", "sequence_batching is ignored"),
        ('cc_model_filenames [{ key: "9.0" value: "h.onnx" }]', "cc_model_filenames is ignored"),
        ('input { name: "images" }', "lists the input 'images', but the model has x"),
        ('input { name: "x" optional: true }', "each call must send input 'x'"),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch is ignored"),
        ('output { name: "y" }', "also returns z"),
        ('output [{ name: "y" dims: 1 reshape { shape: [] } }, { name: "z" }]', "reshape is ignored: output 'y'"),
        ('output [{ name: "y" label_filename: "labels.txt" }, { name: "z" }]', "label_filename is ignored"),
        (
            "optimization { execution_accelerators { gpu_execution_accelerator "
            '{ name: "tensorrt" parameters { key: "precision_mode" value: "FP16" } } } }',
            "precision_mode FP16 is ignored: the program computes in float32",
        ),
    ],
)
def test_warns_of_what_is_not_honoured(run, name, config, warning):
    write(f"{name}/config.pbtxt", config)
    graph = "(float[N,3,H,W] x) => (float[N,4,H,W] y, float[N,4,H,W] z) { y = Conv(x, w) z = Relu(y) }"
    write_model(f"{name}/1/model.onnx", graph=graph)
    failed, _, (error,) = run("load", name)
    assert (failed, error.startswith(f"{name}: "), warning in error) == (False, True, True), error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.pbtxt", 'backend: "python"', "its backend is 'python'"),
        ("config.pbtxt", 'ensemble_scheduling { step [{ model_name: "a" model_version: -1 }] }', "an ensemble"),
        ("config.pbtxt", "\nmax_batchsize: 8", 'config.pbtxt:2:1 : Message type "convserve.triton.ModelConfig" has no'),
        ("config.pbtxt", "input [ {", 'Expected "}"'),
        ("config.pbtxt", CONFIG.encode("utf-16"), "save it as UTF-8"),
        ("config.pbtxt", "version_policy { specific { versions: 3 } }", "selects none of its versions, 1"),
        ("config.pbtxt", 'default_model_filename: "net.onnx"', "has no net.onnx, only model.onnx; rename"),
        ("config.pbtxt", "max_batch_size: 2\n" + warmup([5, 4, 4]), "warm comes from model_warmup"),
        ("config.pbtxt", None, "No such file"),
        ("2", None, "No such file"),
        ("2/.gitkeep", "", "2 is empty"),
        ("2/model.plan", "", "has no model.onnx, only model.plan"),
        ("2/model.onnx", "not a model", "is not an ONNX model"),
    ],
    ids=range(13),
)
def test_broken_model_does_not_stop_the_next(server, run, name, file, content, cause):
    write_folder("repo/broken")
    write_folder(f"repo/{name}", versions=(2,))
    path = Path("repo/broken", file)
    path.symlink_to("gone") if content is None else write(path, content)
    failed, output, (*_, error, summary) = run("load", "repo", "--json")
    assert (failed, error.startswith("broken is not loaded: "), cause in error) == (True, True, True), error
    assert summary == "1 of 2 models failed to load: broken"
    assert [each["name"] for each in json.loads(output)] == [name]
    assert_computes(server, name, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["README.md"], "has no model in Triton's layout"),
        (["model.onnx"], "has no model in Triton's layout"),
        (["repo/net/1/model.onnx"], "has no model in Triton's layout"),
        (["config.pbtxt", "model.onnx"], "the model belongs in given/1/model.onnx"),
    ],
)
def test_folder_in_another_layout(run, files, cause):
    for file in files:
        write(f"given/{file}")
    failed, output, (error,) = run("load", "given")
    assert (failed, output, cause in error) == (True, "", True), error


@pytest.mark.parametrize("saved", ["\ufeff" + CONFIG.replace("\n", "\r\n"), CONFIG.replace("\n", "\r")], ids=range(2))
def test_config_as_editors_save_it(tmp_path, saved):
    write(tmp_path / "clean/config.pbtxt", CONFIG)
    write(tmp_path / "saved/config.pbtxt", saved)
    config = read_config(tmp_path / "saved")
    assert (config, config.max_batch_size) == (read_config(tmp_path / "clean"), 8)


def every_setting(message):
    """Texts that between them set each field and enum value, with lists of messages written without a colon."""
    for field in message.fields:
        if field.message_type:
            values = [f"{{ {inner} }}" for inner in ("", *every_setting(field.message_type))]
        elif field.enum_type:
            values = [each.name for each in field.enum_type.values]
        else:
            values = [{field.TYPE_STRING: '"a"', field.TYPE_BOOL: "true"}.get(field.type, "1")]
        for value in values:
            yield f"{field.name}{'' if field.message_type else ':'} {f'[{value}]' if field.is_repeated else value}"


@pytest.mark.slow
def test_every_field_of_tritons_own_schema_is_read(tmp_path):
    # In a process of its own: tritonclient's protobuf names clash with those that other tests import.
    script = (
        "from tritonclient.grpc.model_config_pb2 import ModelConfig\n"
        "from tests.cli.test_program_load import every_setting\n"
        "for text in every_setting(ModelConfig.DESCRIPTOR): print(text)"
    )
    path = f"import sys; sys.path.append({str(ROOT)!r})\n"
    texts = subprocess.check_output([sys.executable, "-P", "-c", path + script], text=True).splitlines()
    assert len(texts) > 250
    for text in texts:
        write(tmp_path / "config.pbtxt", text)
        read_config(tmp_path)


@pytest.mark.slow
def test_examples_of_the_manual(server, run):
    write_model("net.onnx")
    write_model("inpaint.onnx", graph=TWO_INPUTS)
    write_folder("model_repository/resnet", CONFIG, versions=(1, 2))
    (block,) = code_blocks("docs/cli.md", "console")
    for line in block.splitlines():
        assert not run(*shlex.split(line.removeprefix("$ convserve program"))).failed
    assert server.client.program("resnet-fp16").info.dtype == "float16"
    assert_computes(server, "resnet", 2)
