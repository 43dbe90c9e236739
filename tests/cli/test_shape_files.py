import json
from pathlib import Path

import pytest

from convserve.cli.common import CommandError
from convserve.cli.shapes import read_shapes

CSV = """\
op,x,w,dtype,stride,padding,bias
forward,1x3x8x8,4x3x3x3,float16,2,same,true
wgrad,2x4x9,4x4x2,,,"1,2",
"""
ROWS = [
    {
        "op": "forward",
        "x": [1, 3, 8, 8],
        "w": [4, 3, 3, 3],
        "dtype": "float16",
        "stride": 2,
        "padding": "same",
        "bias": True,
    },
    {"op": "wgrad", "x": [2, 4, 9], "w": [4, 4, 2], "padding": [[1, 2]]},
]
LINES = "\n".join(map(json.dumps, ROWS))
PROBLEMS = [
    "forward float16 x=1x3x8x8 w=4x3x3x3 stride=(2,2) padding=((0,1),(0,1)) bias",
    "wgrad float32 x=2x4x9 w=4x4x2 padding=((1,2),)",
]
SEMICOLONS = CSV.replace(",", ";").replace('"1;2"', "1,2")

SAVED_AS = {
    "csv": CSV,
    "json": json.dumps(ROWS, indent=2),
    "json lines": LINES,
    "json in an object": json.dumps({"model": "net", "shapes": ROWS}),
    "json lines with a bom, comments and crlf": "\ufeff# layers\r\n\r\n"
    + LINES.upper().replace("TRUE", "true").replace("\n", "\r\n\r\n"),
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "excel's separator line": "sep=;\n" + SEMICOLONS,
    "tabs in utf-16": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "title in cp1252": (
        "Couches du mod\u00e8le, v2;;\n;;\n" + SEMICOLONS.replace("1x3x8x8", "1\u00d73\u00d78\u00d78")
    ).encode("cp1252"),
    "blank rows": CSV.replace("\n", "\n,,,,,,\n\n"),
    "capitals and spaces": CSV.upper().replace(",", ", ").replace("X, W", "X Shape , W-shape"),
    "spare columns": "\n".join(f"{label},{line},," for label, line in zip(("#", 1, 2), CSV.splitlines(), strict=True)),
    "repeated header": CSV.replace("wgrad", CSV.splitlines()[0] + "\nwgrad"),
    "spreadsheet numbers": CSV.replace(",2,", ",2.0,").replace("true", "Yes").replace("1x3x8x8", '"(1, 3, 8, 8)"'),
}


def read(tmp_path, content, **defaults):
    path = tmp_path / "shapes.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [str(shape.problem) for shape in read_shapes(path, defaults)]


@pytest.mark.parametrize("form", SAVED_AS)
def test_reads_the_same_as_a_clean_file(tmp_path, form):
    assert read(tmp_path, SAVED_AS[form]) == PROBLEMS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\n\n" + CSV.replace("2x4x9", "2x5x9"), r"line 5: x of shape \(2, 5, 9\) has 5 channels"),
        (CSV.replace("float16", "float").replace("4x4x2", "4xfourx2"), r"(?s)line 2: dtype is float;.*line 3: w is"),
        (CSV.replace('"1,2",', "1,2,true"), "line 3: it has more cells than the header"),
        (CSV.replace(",2,", ",2.5,"), "line 2: stride is '2.5'"),
        (CSV.replace("stride", "strides"), "no column 'strides'; did you mean 'stride'"),
        (CSV.replace("padding", "pad"), "no column 'pad'; did you mean 'padding'"),
        (CSV.replace("padding", "stride"), "line 2: stride is given twice"),
        (CSV.replace("2x4x9", ""), "line 3: x is missing"),
        (CSV.splitlines()[0], "lists no shapes"),
        ("", "header row that has x and w"),
        ("a,b\n1,2\n", "header row that has x and w"),
        ("\n" + LINES[:-1], "line 3: not valid JSON"),
        (LINES.replace('"wgrad"', '"up"'), "line 2: op is 'up'"),
        (json.dumps(ROWS, indent=0).replace('"wgrad"', '"up"'), "line 21: op is 'up'"),
        ('x,w,name\n1x1x3,1x1x2,"a\n1x1x4,1x1x2,b\n', "line 2: a quote is never closed"),
        ("x,w\n0x1x3,1x1x2", "line 2: .* an empty batch"),
        ("[[1, 2]]", "is not an object"),
    ],
)
def test_bad_row_is_reported_with_its_line(tmp_path, content, message):
    with pytest.raises(CommandError, match=message):
        read(tmp_path, content)


def test_defaults_fill_only_blanks(tmp_path):
    expected = [PROBLEMS[0], PROBLEMS[1].replace("float32", "float64")]
    assert read(tmp_path, CSV, dtype="float64") == expected
    assert read(tmp_path, json.dumps({"dtype": "float64", "shapes": ROWS})) == expected


def test_all_gives_the_epilogue_to_forward_alone(tmp_path):
    assert read(tmp_path, "op,x,w,activation\nall,1x1x3,1x1x2,relu") == [
        f"{op} float32 x=1x1x3 w=1x1x2{tail}" for op, tail in (("forward", " relu"), ("dgrad", ""), ("wgrad", ""))
    ]


def test_the_workloads_are_a_shape_file():
    assert len(read_shapes(Path(__file__).parents[2] / "benchmarks/workloads.csv", {})) == 77
