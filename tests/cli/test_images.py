"""Image files through `run` and jobs, against SciPy."""

import os
import sys

import imagecodecs
import nibabel
import numpy as np
import PIL.Image
import pytest
import safetensors.numpy
import scipy.ndimage
import tifffile

from convserve.client import Graph
from tests.support.scipy_cases import NDIMAGE_MODES, assert_same

RANDOM = np.random.default_rng(0)
STACK, COLOURS = RANDOM.integers(0, 65_536, (5, 12, 14), "u2"), RANDOM.integers(0, 256, (12, 14, 3), "u1")
PLANE = STACK[0]
PSF = RANDOM.random((4, 3, 2)) / 24
PSF_2D = PSF.sum(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    tifffile.imwrite("psf.tif", PSF, photometric="minisblack")
    np.save("psf2.npy", PSF_2D)


@pytest.fixture
def filtered(convserve):
    def run(psf, *options):
        job_id = convserve("job", "submit", "filter", "in", "--w", psf, *options).out
        assert not convserve("job", "fetch", job_id, "-o", "out").error
        again = convserve("job", "fetch", job_id, "-o", "out")
        assert again.out.startswith("wrote 0 results") and not again.error

    return run


def expected(image, psf, output="f4", **keywords):
    return scipy.ndimage.convolve(image, psf, output=output, **keywords)


def test_a_folder_with_a_damaged_tiff_is_repaired_and_retried(convserve):
    stacks = {f"t{number}.tif": np.roll(STACK, number) for number in range(4)}
    for name, stack in stacks.items():
        tifffile.imwrite(f"in/{name}", stack)
    os.truncate("in/t2.tif", 700)
    submitted = convserve("job", "submit", "filter", "in", "--w", "psf.tif", "--mode", "mirror")
    assert "1 of 4 items fail; first t2.tif" in submitted.err
    assert "t2.tif cannot be read, or is cut short" in convserve("job", "fetch", submitted.out[:9], "-o", "out").error
    assert sorted(os.listdir("out")) == ["t0.tif", "t1.tif", "t3.tif"]

    tifffile.imwrite("in/t2.tif", stacks["t2.tif"])
    os.chdir("out")
    retried = convserve("job", "retry", submitted.out).out
    assert convserve("job", "fetch", retried, "-o", ".").out == "wrote 1 results to ."
    assert sorted(os.listdir()) == sorted(stacks)
    for name, stack in stacks.items():
        assert_same(tifffile.imread(name), expected(stack, PSF, mode="mirror"))


@pytest.mark.parametrize("mode", NDIMAGE_MODES[:5])
def test_modes_origins_and_dtypes(convserve, mode):
    tifffile.imwrite("a.tif", STACK)
    options = ("--mode", mode, "--cval", 900, "--origin", "1,-1,0", "--out-dtype", "uint16")
    assert not convserve("run", "filter", "a.tif", "psf.tif", "-o", "b.tif", *options).error
    assert_same(tifffile.imread("b.tif"), expected(STACK, PSF, "u2", mode=mode, cval=900, origin=(1, -1, 0)))


def _a_plane_at_a_time(path):
    for plane in STACK:
        tifffile.imwrite(path, plane, append=True)


def _by_pillow(path):
    first, *others = map(PIL.Image.fromarray, STACK)
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")


WAYS_TO_SAVE = {
    "plain": lambda path: tifffile.imwrite(path, STACK, metadata=None),
    "big-endian": lambda path: tifffile.imwrite(path, STACK, byteorder=">", imagej=True),
    "tiled": lambda path: tifffile.imwrite(path, STACK, bigtiff=True, tile=(16, 16), compression="zlib"),
    "ome": lambda path: tifffile.imwrite(path, STACK, ome=True),
    "float64": lambda path: tifffile.imwrite(path, STACK.astype("f8"), compression="lzw"),
    "uint32": lambda path: tifffile.imwrite(path, STACK.astype("u4")),
    "appended": _a_plane_at_a_time,
    "pillow": _by_pillow,
}


def test_tiffs_as_people_save_them(filtered):
    for name, save in WAYS_TO_SAVE.items():
        save(f"in/{name}.TIFF")
    filtered("psf.tif")
    for name in WAYS_TO_SAVE:
        assert_same(tifffile.imread(f"out/{name}.TIFF"), expected(STACK, PSF))


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_cut_stack_is_never_taken_for_a_shorter_one(convserve, way):
    WAYS_TO_SAVE[way]("whole.tif")
    with open("whole.tif", "rb") as file:
        data = file.read()
    for length in range(0, len(data), len(data) // 23):
        with open(f"in/{length}.tif", "wb") as file:
            file.write(data[:length])
    job_id = convserve("job", "submit", "filter", "in", "--w", "psf2.npy", "--axes=-2,-1").out
    assert "items failed" in convserve("job", "fetch", job_id, "-o", "out").error
    for name in os.listdir("out"):
        assert_same(tifffile.imread(f"out/{name}"), expected(STACK, PSF_2D, axes=(1, 2)))


def test_voxel_size_and_orientation_are_kept(filtered):
    metadata = {"axes": "ZYX", "spacing": 0.4, "unit": "um"}
    tifffile.imwrite("in/a.tif", STACK, imagej=True, resolution=(8, 4), metadata=metadata)
    sizes = {"axes": "ZYX", "PhysicalSizeX": 0.1, "PhysicalSizeZ": 0.3, "PhysicalSizeZUnit": "\u00b5m"}
    tifffile.imwrite("in/b.ome.tif", STACK, metadata=sizes, extratags=[(274, "H", 1, 4, False)])
    affine = np.array([[0, -2, 0, 9], [1.5, 0, 0, -4], [0, 0, 3, 1], [0, 0, 0, 1]])
    scan = nibabel.Nifti1Image(STACK.astype("i2"), affine)
    scan.header.set_slope_inter(2, -1024)
    scan.header.set_xyzt_units("mm")
    scan.set_qform(affine, code="scanner")
    nibabel.save(scan, "in/c.nii.gz")
    nibabel.save(nibabel.Nifti2Image(STACK, affine), "in/d.nii")
    filtered("psf.tif")

    with tifffile.TiffFile("out/a.tif") as a, tifffile.TiffFile("out/b.ome.tif") as b:
        assert (a.series[0].axes, a.imagej_metadata["spacing"], a.imagej_metadata["unit"]) == ("ZYX", 0.4, "um")
        assert (a.pages[0].resolution, b.pages[0].tags[274].value) == ((8, 4), 4)
        pixels = tifffile.xml2dict(b.ome_metadata)["OME"]["Image"]["Pixels"]
        assert {"axes": b.series[0].axes, **{name: pixels[name] for name in list(sizes)[1:]}} == sizes
    c, d = nibabel.load("out/c.nii.gz"), nibabel.load("out/d.nii")
    assert (c.header.get_zooms(), c.header.get_xyzt_units()[0], c.header["qform_code"]) == ((1.5, 2, 3), "mm", 1)
    assert isinstance(d, nibabel.Nifti2Image)
    for result, values in ((c, STACK.astype("i2") * 2.0 - 1024), (d, STACK)):
        np.testing.assert_array_equal(result.affine, affine)
        assert_same(np.asarray(result.dataobj).copy(), expected(values, PSF))


def test_a_png_stays_one_only_if_it_can_hold_the_result(filtered):
    PIL.Image.fromarray(PLANE).save("in/a.png", dpi=(254, 127))
    PIL.Image.fromarray(PLANE).save("in/b.png")
    tifffile.imwrite("in/b.tif", STACK[1])
    np.save("in/c.npy", STACK[2])
    filtered("psf2.npy")
    assert sorted(os.listdir("out")) == ["a.tif", "b.png.tif", "b.tif", "c.npy"]
    for name, plane in (("a.tif", PLANE), ("b.png.tif", PLANE), ("b.tif", STACK[1])):
        assert_same(tifffile.imread(f"out/{name}"), expected(plane, PSF_2D))
    assert tifffile.TiffFile("out/a.tif").pages[0].get_resolution("inch") == pytest.approx((254, 127))
    assert_same(np.load("out/c.npy"), expected(STACK[2], PSF_2D))

    os.rename("out", "floats")
    filtered("psf2.npy", "--out-dtype", "uint16")
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))
    with PIL.Image.open("out/a.png") as a:
        assert_same(np.asarray(a), expected(PLANE, PSF_2D, "u2"))
        assert a.info["dpi"] == pytest.approx((254, 127))


def test_colours_are_filtered_one_by_one(convserve, filtered):
    PIL.Image.fromarray(COLOURS).save("in/a.png")
    (palette := PIL.Image.fromarray(COLOURS).quantize(9)).save("in/b.png")
    tifffile.imwrite("in/c.tif", COLOURS)
    assert "0,1 for a colour image" in convserve("job", "submit", "filter", "in", "--w", "psf2.npy").error
    filtered("psf2.npy", "--axes", "0,1", "--out-dtype", "uint8")
    for name, colours in (("a.png", COLOURS), ("b.png", np.asarray(palette.convert("RGB"))), ("c.tif", COLOURS)):
        with PIL.Image.open(f"out/{name}") as result:
            assert_same(np.asarray(result), expected(colours, PSF_2D, "u1", axes=(0, 1)))


def write_ome_set():
    """Two files that each describe both planes."""
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    sizes = 'SizeX="14" SizeY="12" SizeZ="2" SizeC="1" SizeT="1" PhysicalSizeX="0.5"'
    for z in range(2):
        description = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{z}">'
            f'<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" {sizes}>'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"in/{z}.ome.tif", STACK[z], description=description, metadata=None)


def ome_pixels(path):
    with tifffile.TiffFile(path) as file:
        return tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]


def test_each_file_of_an_ome_set_gives_its_own_plane(filtered):
    write_ome_set()
    filtered("psf2.npy")
    for z in range(2):
        assert_same(tifffile.imread(f"out/{z}.ome.tif"), expected(STACK[z], PSF_2D))
        assert ome_pixels(f"out/{z}.ome.tif")["PhysicalSizeX"] == 0.5


def test_what_imagej_cannot_hold_keeps_its_voxel_size_as_ome(filtered):
    metadata = {"axes": "ZYX", "spacing": 0.4, "unit": "nm"}
    tifffile.imwrite("in/a.tif", STACK, imagej=True, resolution=(8, 4), metadata=metadata)
    filtered("psf.tif", "--out-dtype", "float64")
    pixels = ome_pixels("out/a.tif")
    assert [pixels[f"PhysicalSize{each}"] for each in ("X", "Y", "Z", "ZUnit")] == [0.125, 0.25, 0.4, "nm"]


def test_odd_metadata_is_no_obstacle(filtered):
    tifffile.imwrite("in/pages.tif", STACK, description="ImageJ=1.54f\nimages=5\n", metadata=None)
    tifffile.imwrite("in/zero.tif", STACK)
    with tifffile.TiffFile("in/zero.tif", mode="r+b") as file:
        file.pages[0].tags["XResolution"].overwrite((0, 0))
    tifffile.imwrite(os.fsdecode(b"in/5 \xb5m.tif"), STACK)
    filtered("psf.tif")
    assert sorted(os.listdir("out")) == ["5 _m.tif", "pages.tif", "zero.tif"]
    for name in os.listdir("out"):
        assert_same(tifffile.imread(f"out/{name}"), expected(STACK, PSF))


@pytest.mark.parametrize("mode", ["P", "CMYK", "LA", "RGBA"])
def test_a_tiffs_colours_keep_their_meaning(convserve, mode):
    image = PIL.Image.fromarray(COLOURS).convert(mode)
    image.save("a.tif")
    np.save("one.npy", np.ones((1, 1)))
    convserve("run", "filter", "a.tif", "one.npy", "--axes", "0,1", "--out-dtype", "uint8", "-o", "b.tif")
    with PIL.Image.open("b.tif") as result:
        assert (result.mode, result.n_frames) == ("RGB" if mode == "P" else mode, 1)
        assert_same(np.asarray(result), np.asarray(image.convert(result.mode)))


@pytest.mark.parametrize(
    ("op", "column", "cell"), [("forward", "psf", "b.tif"), ("filter", "psf", "b.npy"), ("filter", "mode", "wrap")]
)
def test_a_column_that_would_change_the_result_is_refused(convserve, op, column, cell):
    with open("m.csv", "w") as file:
        file.write(f"file,{column}\na.tif,{cell}\n")
    error = convserve("job", "submit", op, "m.csv", "--w", "psf.tif").error
    assert "m.csv, line 2" in error and column in error


def test_files_that_would_be_misread_are_refused(convserve):
    with open("deep.png", "wb") as file:
        file.write(imagecodecs.png_encode(COLOURS.astype("u2") * 257))
    with tifffile.TiffWriter("two.tif") as file:
        file.write(PLANE)
        file.write(PLANE[:5])
    np.save("complex.npy", PLANE * 1j)
    tifffile.imwrite("jpeg.tif", np.tile(COLOURS, (9, 9, 1)), compression="jpeg")
    os.truncate("jpeg.tif", os.path.getsize("jpeg.tif") * 3 // 4)
    write_ome_set()
    os.remove("in/1.ome.tif")
    causes = {"deep.png": "16-bit colours", "two.tif": "2 images", "complex.npy": "real numbers"}
    for name, cause in (causes | {"jpeg.tif": "cut short", "in/0.ome.tif": "cut short"}).items():
        assert cause in convserve("run", "filter", name, "psf2.npy", "-o", "y.tif").error
    assert not os.path.exists("y.tif")


def test_run_writes_what_the_name_says(convserve):
    tifffile.imwrite("a.tif", PLANE)
    np.save("w.npy", PSF_2D[None, None].astype("f4"))
    readers = {
        "tif": tifffile.imread,
        "nii.gz": lambda path: np.asarray(nibabel.load(path).dataobj).copy(),
        "npz": lambda path: np.load(path)["result"],
        "safetensors": lambda path: safetensors.numpy.load_file(path)["result"],
        "npy": np.load,
        "out": np.load,
    }
    command = ("run", "forward", "a.tif", "w.npy", "--padding", "same_lower", "--padding-mode", "circular", "-o")
    for suffix, read in readers.items():
        ran = convserve(*command, f"y.{suffix}")
        assert not ran.error
        assert ("lacks its voxel size" in ran.err) == (suffix == "nii.gz")
        assert_same(read(f"y.{suffix}"), scipy.ndimage.correlate(PLANE, PSF_2D, "f4", "wrap"))
    assert "PNG holds one plane of uint8" in convserve(*command, "y.png").error
    assert "not written" in convserve(*command, "y.jpg").error
    assert not (os.path.exists("y.png") or os.path.exists("y.jpg"))


def test_other_operations_take_a_folders_images_only_when_asked(convserve, server, load):
    np.save("in/a.npy", PLANE[None, None].astype("f4"))
    PIL.Image.fromarray(PLANE).save("in/b.png")
    tifffile.imwrite("in/c.tif", PLANE, resolution=(3, 5))
    with open("in/notes.txt", "w"):
        graph = Graph()
    graph.output("y", graph.conv(graph.input("x", 1), PSF_2D[None, None], padding="same_lower"))
    op = f"program:{load(server.client, graph).name}"

    submitted = convserve("job", "submit", op, "in")
    assert "skipped 3 of the files in in (1 .png, 1 .tif, 1 .txt)" in submitted.err and "--images" in submitted.err
    assert server.client.job(submitted.out).status().items == 1
    assert server.client.job(convserve("job", "submit", op, "in/*.tif").out).status().items == 1
    convserve("job", "fetch", convserve("job", "submit", op, "in", "--images").out, "-o", "out")
    assert sorted(os.listdir("out")) == ["a.npy", "b.tif", "c.tif"]
    for name in ("b.tif", "c.tif"):
        assert_same(tifffile.imread(f"out/{name}"), scipy.ndimage.correlate(PLANE, PSF_2D, "f4", "constant"))
    assert tifffile.TiffFile("out/c.tif").pages[0].resolution == (3, 5)


@pytest.mark.parametrize("shape", [(-1, 3, -1, -1), (-1, -1, -1, 3)])
def test_colours_go_where_a_program_has_its_channels(convserve, server, load, shape):
    PIL.Image.fromarray(COLOURS).save("in/a.png")
    graph = Graph()
    pixels = graph.cast(graph.input("x", shape=shape, dtype="uint8"), "float32")
    graph.output("y", graph.mean(pixels, (2, 3) if shape[1] == 3 else (1, 2)))
    job_id = convserve("job", "submit", f"program:{load(server.client, graph).name}", "in/a.png").out
    convserve("job", "fetch", job_id, "-o", "out")
    assert_same(np.load("out/a.npy"), COLOURS.mean((0, 1))[None].astype("f4"))


def test_a_missing_library_names_the_extra(convserve, monkeypatch):
    tifffile.imwrite("in/a.tif", PLANE)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert "convserve[images]" in convserve("job", "submit", "filter", "in", "--w", "psf2.npy").error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("filter",), "filter needs --w"),
        (("filter", "--w", "psf.tif", "--padding-mode", "reflect"), "use --mode"),
        (("filter", "--w", "psf.tif", "--mode", "edge"), "use one of reflect"),
        (("filter", "--w", "psf.tif", "--out-dtype", "int8"), "filter gives float32"),
        (("forward", "--w", "psf.tif", "--mode", "wrap"), "use --padding-mode"),
        (("forward", "--w", "psf.tif"), "for its images, pass --images"),
    ],
)
def test_refusal_names_the_cure(convserve, arguments, message):
    tifffile.imwrite("in/a.tif", STACK)
    assert message in convserve("job", "submit", arguments[0], "in", *arguments[1:]).error
