"""Inputs as people keep them, outputs that harm nothing, and the job commands."""

import json
import os
import pickle
import signal
import subprocess
import sys

import ml_dtypes
import nibabel
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from convserve.cli import array_files
from convserve.cli.common import CommandError
from convserve.cli.job_inputs import find_sources
from convserve.cli.main import app
from convserve.core.problem import Direction
from tests.support.oracle import Case, assert_close
from tests.support.servers import COMMAND, run_command

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3), padding=1)
A, W, DY = CASE.operands()
B, C = A + 1, A + 2


def read(*inputs, op="forward", shared=()):
    """By name: the arguments, or the failure."""
    items = [source.load() for source in find_sources(Direction(op), list(map(str, inputs)), shared)]
    return {
        item.name: item.failure or {name: np.asarray(value).tolist() for name, value in item.arguments.items()}
        for item in items
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "in/deep").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for name, array in (("in/scan 10", B), ("in/scan 2", A), ("in/deep/scan 2", C), ("in/w", W)):
        np.save(name, array)
    return tmp_path


@pytest.fixture
def job_command(server):
    def run(*arguments):
        """What it prints, and its error."""
        result = CliRunner().invoke(app, ["job", *map(str, arguments), "--address", server.address])
        assert result.exception is None or isinstance(result.exception, CommandError), result.exception
        return result.stdout.strip(), str(result.exception or "")

    return run


def test_every_kind_of_file(folder):
    np.savez_compressed("in/pack.npz", b=B, a=np.asfortranarray(A))
    np.savez("in/one.NPZ.npz", only=A)
    np.savez("in/pair.npz", x=A, w=W)
    safetensors.torch.save_file(
        {"t.1": torch.from_numpy(A).bfloat16(), "t.0": torch.from_numpy(B)}, "in/t.safetensors", {"by": "test"}
    )
    for litter in ("in/._scan 2.npy", "in/notes.txt"):
        (folder / litter).write_text("not an array")
    a, b, c, w, rounded = (each.tolist() for each in (A, B, C, W, A.astype(ml_dtypes.bfloat16)))
    assert list(read("in").items()) == [
        ("deep/scan 2.npy", {"x": c}),
        ("one.NPZ.npz", {"x": a}),
        ("pack.npz:a", {"x": a}),
        ("pack.npz:b", {"x": b}),
        ("pair.npz", {"x": a, "w": w}),
        ("scan 2.npy", {"x": a}),
        ("scan 10.npy", {"x": b}),
        ("t.safetensors:t.0", {"x": b}),
        ("t.safetensors:t.1", {"x": rounded}),
        ("w.npy", {"x": w}),
    ]
    assert list(read("in/**/scan 2.npy", "in/pack.npz:b")) == ["deep/scan 2.npy", "scan 2.npy", "pack.npz:b"]
    for absent, message in (("in/*.tif", "there is no"), ("in/*.txt", "has no .npy")):
        with pytest.raises(CommandError, match=message):
            read(absent)


def test_safetensors_in_bfloat16_and_complex64_need_no_pytorch(folder):
    tensors = {"b": torch.tensor([1.5]).bfloat16(), "c": torch.tensor([1 + 2j])}
    safetensors.torch.save_file(tensors, "t.safetensors")
    script = (
        "import pathlib, sys; from convserve.cli.array_files import load\n"
        "b, c = (load(pathlib.Path('t.safetensors'), key) for key in 'bc')\n"
        "print(b.dtype, b.item(), c.dtype, c.item(), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["bfloat16", "1.5", "complex64", "(1+2j)", "False"]


def test_safetensors_files_are_parsed_once_and_not_left_open(folder, monkeypatch):
    opened = []

    def safe_open(path, framework):
        opened.append(path)
        return safetensors.safe_open(path, framework)

    monkeypatch.setattr(array_files, "safe_open", safe_open)
    descriptors, arrays = psutil.Process().num_fds(), []
    for number in range(50):
        path = folder / f"{number}.safetensors"
        safetensors.torch.save_file({f"t{key}": torch.ones(2) for key in range(10)}, path)
        arrays += [array_files.load(path, key) for key in array_files.members(path)]
    assert (len(arrays), len(opened)) == (500, 50)
    assert psutil.Process().num_fds() < descriptors + 10


def test_no_item_is_doubled_or_dropped(folder):
    (folder / "in/latest").symlink_to("deep")
    np.savez("in/pack", a=A, w=W)
    shared = [(folder / "in/w.npy", None), (folder / "in/pack.npz", "w")]
    assert list(read("in", shared=shared)) == ["deep/scan 2.npy", "pack.npz:a", "scan 2.npy", "scan 10.npy"]
    assert list(read("in/pack.npz", shared=shared)) == ["pack.npz:a"]
    (folder / "items.csv").write_text(f"path,name\nin/w.npy,X\n# in/w.npy,no\n/{folder}/in/w.npy,input\n")
    assert read("items.csv") == {name: {"x": W.tolist()} for name in ("X", "input")}


class Explosive:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_unreadable_files_fail_alone_and_nothing_is_unpickled(folder):
    bad = folder / "bad"
    bad.mkdir()
    np.save(bad / "objects", np.array([Explosive()]), allow_pickle=True)
    np.savez(bad / "objects", only=np.array([Explosive()]))
    np.savez(bad / "unclear", x=A, y=B)
    (bad / "pickle.npy").write_bytes(pickle.dumps(Explosive()))
    (bad / "empty.npz").touch()
    (bad / "cut.npy").write_bytes((folder / "in/w.npy").read_bytes()[:-1])
    (bad / "cut.safetensors").write_bytes(safetensors.torch.save({"a": torch.ones(9)})[:-1])
    (bad / "bytes.safetensors").write_bytes(safetensors.torch.save({"a": torch.ones(9).to(torch.float8_e4m3fn)}))
    (bad / "link.npy").symlink_to("absent")
    causes = (
        "is F8_E4M3",
        "cut short",
        "cut short",
        "is not a .npy file",
        "No such file",
        *["never loaded"] * 2,
        "is not a .npy file",
        "also y",
    )
    for (name, failure), cause in zip(read(bad).items(), causes, strict=True):
        assert cause in failure and name in failure
    assert not (folder / "unpickled").exists()


CLEAN = "name,dy,w,x_shape\nfirst,scan 2.npy,w.npy,2x3x9x8\n,deep/scan 2.npy,,2x3x9x9\n"
AS_SAVED = {
    "excel": (
        "utf-8-sig",
        'Name;DY;W;X Shape;Notes\r\nfirst;scan 2.npy;w.npy;2, 3, 9, 8;"a; b"\r\n'
        ";;;;\r\n;deep\\scan 2.npy;-;(2, 3, 9, 9);\r\n",
    ),
    "unicode text": (
        "utf-16",
        "Scans of May\r\n\r\nname\tinput\tw\tx-shape\r\n first \t scan 2.npy \tw.npy\t2 3 9 8\r\n"
        "\t./deep/scan 2.npy\t\t2*3*9*9",
    ),
    "pandas": (
        "utf-8",
        ',name,file,w,x_shape\n0,first,scan 2.npy,w.npy,"[2, 3, 9, 8]"\n# later\n1,,deep/scan 2.npy,,"[2, 3, 9, 9]"\n',
    ),
    "lines": (
        "utf-8",
        '{"name": "first", "dy": "scan 2.npy", "w": "w.npy", "x_shape": [2, 3, 9, 8]}\r\n\n'
        '{"dy": "deep/scan 2.npy", "w": null, "name": null, "x_shape": [2.0, 3, 9, 9]}',
    ),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_manifests_as_people_save_them(folder, form):
    (folder / "in/clean.csv").write_text(CLEAN)
    (folder / "in/saved.csv").write_bytes(AS_SAVED[form][1].encode(AS_SAVED[form][0]))
    expected = {
        "first": {"dy": A.tolist(), "w": W.tolist(), "x_shape": [2, 3, 9, 8]},
        "scan 2.npy": {"dy": C.tolist(), "x_shape": [2, 3, 9, 9]},
    }
    assert read("in/saved.csv", op="dgrad") == read("in/clean.csv", op="dgrad") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,stride\na.npy,2", "line 2: stride is the same for a whole job"),
        ("x,weights\na.npy,w.npy", "did you mean 'w'"),
        ("x,bias_path\na.npy,b.npy", "did you mean 'bias'"),
        ("name,x\n#1,a.npy", "line 2: it starts with #"),
        ("x,bais\na.npy,b.npy", "did you mean 'bias'"),
        ("x,dy\na.npy,b.npy", "dy has no meaning for forward"),
        ("x,w\na.npy,w.npy\n,w.npy", "line 3: x is missing"),
        ('{"x": [[1, 2]]}', "give the name of a file"),
        ("a.npy\nb.npy", "a header row"),
    ],
)
def test_manifest_that_could_mislead_is_refused(folder, text, message):
    (folder / "items.csv").write_text(text)
    with pytest.raises(CommandError, match=message):
        read("items.csv")


def test_submit_watch_fetch_and_fetch_again(folder, job_command, server):
    (folder / "in/broken.npy").write_text("?")
    job_id, _ = job_command("submit", "forward", "in", "--w", "in/w.npy", "--padding", 1, "--label", "May")
    assert any(line.split()[0] == job_id and line.endswith("May") for line in job_command("list")[0].splitlines())
    output, error = job_command("watch", job_id, "--json")
    assert (json.loads(output)["failures"][0]["name"], "1 of 4 items failed" in error) == ("broken.npy", True)

    def fetch(*more):
        output, error = job_command("fetch", job_id, "-o", "out", "--json", *more)
        return json.loads(output)["written"], json.loads(output)["already_there"], error

    assert fetch()[:2] == (3, 0)
    outputs = {"scan 2.npy": A, "scan 10.npy": B, "deep/scan 2.npy": C}
    for name, x in outputs.items():
        assert_close(np.load(folder / "out" / name), CASE.expected("forward", x, W, DY), "float32")
    os.remove("out/scan 10.npy")
    assert fetch()[:2] == (1, 2)
    np.save("out/scan 2", DY)
    written, there, error = fetch()
    assert (written, there, "scan 2.npy exists" in error) == (0, 2, True)
    assert np.array_equal(np.load("out/scan 2.npy"), DY)
    assert fetch("--force")[:2] == (1, 2)
    assert len([path for path in (folder / "out").rglob("*") if path.is_file()]) == 3
    failed = run_command("job", "fetch", job_id, "-o", "out", "--address", server.address)
    assert (failed.returncode, "broken.npy" in failed.stderr, "Traceback" in failed.stderr) == (1, True, False)
    assert "is done" in job_command("cancel", job_id)[0]
    job_command("delete", job_id)
    assert job_id not in job_command("list", "--json")[0]
    assert "give --w" in job_command("submit", "forward", "in")[1]


def test_sum_that_lacks_an_item_is_named_so(folder, job_command):
    np.save("dy", DY)
    for name, more in (("sum", ""), ("partial-sum", "dy.npy,absent.npy\n")):
        (folder / "items.csv").write_text(f"dy,x\ndy.npy,in/scan 2.npy\n{more}dy.npy,in/scan 10.npy\n")
        job_id, _ = job_command("submit", "wgrad", "items.csv", "--w-shape", "4x3x3x3", "--padding", 1, "--sum")
        assert ("absent.npy" in job_command("fetch", job_id, "-o", name)[1]) == bool(more)
        assert os.listdir(name) == [f"{name}.npy"]
        assert_close(np.load(f"{name}/{name}.npy"), CASE.expected("wgrad", A + B, W, DY), "float32")


def test_fetch_stays_inside_its_folder_whatever_the_names(folder, job_command, client):
    names = [
        "../up",
        f"{folder}/absolute",
        "..\\..\\back",
        "C:\\drive",
        "",
        ".",
        "a\0\n",
        "Same",
        "same",
        "same~8",
        "same.npy",
        "same.npy/inner",
        "nul",
        "é" * 400,
        "link/out",
    ]
    (folder / "out").mkdir()
    (folder / "out/link").symlink_to(folder / "in")
    outside = set(folder.rglob("*"))
    job = client.submit("forward", {name: A + number for number, name in enumerate(names)}, W, padding=1)
    output, error = job_command("fetch", job.id, "-o", "out", "--force")
    assert (output, "leads out of" in error) == (f"wrote {len(names) - 1} results to out", True)
    written = [path for path in set(folder.rglob("*")) - outside if path.is_file()]
    assert all(path.resolve().is_relative_to(folder / "out") for path in written)
    assert (
        len({str(path).casefold() for path in written})
        == len({np.load(path).tobytes() for path in written})
        == len(names) - 1
    )


def test_an_interrupted_fetch_drops_the_files_that_it_is_compressing(server, convserve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nibabel.save(nibabel.Nifti1Image(np.random.default_rng(0).random((2000, 2000), "f4"), np.eye(4)), "a.nii.gz")
    np.save("w", np.ones((1, 1), "f4"))
    job_id = convserve("job", "submit", "filter", "a.nii.gz", "--w", "w.npy", "--tuning", "off").out.strip()
    with subprocess.Popen(
        [*COMMAND, "job", "fetch", job_id, "-o", "out", "--address", server.address],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as fetching:
        while not any(path.stat().st_size > 2**20 for path in tmp_path.glob("out/*.partial")):
            assert fetching.poll() is None
        fetching.send_signal(signal.SIGINT)
    assert (fetching.returncode, os.listdir("out")) == (130, [])
    server.client.job(job_id).delete()
