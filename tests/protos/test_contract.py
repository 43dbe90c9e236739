import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

ROOT = Path(__file__).parents[2]


def protoc(*options, name="convserve"):
    source = ["-Iconvserve/protos=protos", f"convserve/protos/v1/{name}.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *source, *options], cwd=ROOT, check=True)


@pytest.mark.parametrize(("name", "more"), [("convserve", ["grpc_python"]), ("inference", []), ("triton_config", [])])
def test_committed_stubs_are_what_the_contract_generates(tmp_path, name, more):
    protoc(*(f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", *more)), name=name)
    stubs = list((tmp_path / "convserve/protos/v1").iterdir())
    assert len(stubs) == 2 + len(more)
    assert [stub.name for stub in stubs if stub.read_text() != (ROOT / "protos/v1" / stub.name).read_text()] == []


def test_every_call_message_field_and_value_has_a_comment(tmp_path):
    protoc("--include_source_info", f"--descriptor_set_out={tmp_path}/set")
    (file,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    # A path is (4: message, 5: enum or 6: service, its index), then (2, the index of a field, value or call).
    paths = [(tuple(each.path), each) for each in file.source_code_info.location]
    declared = [
        each for path, each in paths if len(path) in (2, 4) and path[0] in (4, 5, 6) and path[2:3] in ((), (2,))
    ]
    assert len(declared) > 200
    assert [f"line {each.span[0] + 1}" for each in declared if not each.leading_comments.strip()] == []
