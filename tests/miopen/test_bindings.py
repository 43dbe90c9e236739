"""A C compiler checks the bindings against MIOpen's own header."""

import ctypes
import enum
import re
import subprocess

import pytest

from convserve.server.engines.miopen import constants, library
from tests.miopen import stack

# The header names one struct as only C++ may.
INCLUDES = """
#include <stdbool.h>
#include <stddef.h>
typedef struct miopenTensorArgument_t miopenTensorArgument_t;
#include <miopen/miopen.h>
"""
STRUCTS = {library.TensorArgument: "miopenTensorArgument_t", library.ConvSolution: "miopenConvSolution_t"}
# test_traps.py checks what a release does that lacks these.
LATER_THAN_3_4 = {"MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE", "miopenMathPEDANTIC"}
# Of __builtin_classify_type, for which an enum is an integer.
INTEGER, POINTER, REAL, STRUCT = 1, 5, 8, 12


def compile_c(source, *options):
    command = [*stack.GCC, *options, "-x", "c", "-"]
    return subprocess.run(command, input=INCLUDES + source, capture_output=True, text=True)


@pytest.fixture(scope="module")
def header():
    return compile_c("", "-E", "-P").stdout


def failures(conditions):
    source = "".join(f'_Static_assert({condition}, "{about}");\n' for about, condition in conditions)
    return re.findall(r"error: (.*)", compile_c(source, "-fsyntax-only").stderr)


def is_like(expression, ours):
    """The C condition that an expression has the class and the size of a ctypes type, as has what it points to."""
    if issubclass(ours, ctypes.Structure):
        return f"__builtin_types_compatible_p(__typeof__((0, {expression})), {STRUCTS[ours]})"
    points = issubclass(ours, ctypes._Pointer)
    kind = POINTER if points or ours._type_ in "Pz" else REAL if ours._type_ in "fd" else INTEGER
    condition = f"__builtin_classify_type({expression}) == {kind} && sizeof({expression}) == {ctypes.sizeof(ours)}"
    return f"{condition} && {is_like(f'*{expression}', ours._type_)}" if points else condition


def constant_conditions(header, members):
    spellings = {name.replace("_", "").lower(): name for name in re.findall(r"(\w+)\s*=", header)}
    return [(name, f"{spellings[name.replace('_', '').lower()]} == {value}") for name, value in members.items()]


def prototype_conditions(header, prototypes):
    for name, ours in prototypes.items():
        (declared,) = re.findall(rf"miopenStatus_t\s+{name}\s*\((.*?)\);", header, re.DOTALL)
        types = [re.sub(r"\w+$", "", parameter.strip()) for parameter in declared.split(",")]
        yield f"{name} takes {len(types)}", int(len(types) == len(ours))
        for index, (theirs, parameter) in enumerate(zip(types, ours, strict=False)):
            yield f"{name} parameter {index}", is_like(f"(({theirs})0)", parameter)


def struct_conditions(ours, theirs):
    yield theirs, f"sizeof({theirs}) == {ctypes.sizeof(ours)}"
    for name, kind in ours._fields_:
        placed = f"offsetof({theirs}, {name}) == {getattr(ours, name).offset}"
        yield f"{theirs}.{name}", f"{placed} && {is_like(f'(({theirs} *)0)->{name}', kind)}"


def test_constants(header):
    kinds = [kind for kind in vars(constants).values() if isinstance(kind, enum.EnumType) and kind.__members__]
    ours = {kind.PREFIX + name: member.value for kind in kinds for name, member in kind.__members__.items()}
    checked = {name: value for name, value in ours.items() if name not in LATER_THAN_3_4}
    assert len(checked) == len(ours) - 2 >= 30
    assert failures(constant_conditions(header, checked)) == []


def test_prototypes(header):
    assert failures([("status", "sizeof(miopenStatus_t) == sizeof(int)")]) == []
    assert failures(prototype_conditions(header, library.PROTOTYPES)) == []


def test_structs():
    assert set(STRUCTS) == {each for each in vars(library).values() if isinstance(each, type(ctypes.Structure))}
    assert failures(each for pair in STRUCTS.items() for each in struct_conditions(*pair)) == []


def test_wrong_bindings_would_be_noticed(header):
    class Swapped(ctypes.Structure):
        _fields_ = (("id", ctypes.c_int), ("buffer", ctypes.c_void_p), ("descriptor", ctypes.c_void_p))

    wrong = {
        "miopenDestroy": (),
        "miopenGetSolutionSize": (ctypes.c_void_p, ctypes.POINTER(ctypes.c_int)),
        "miopenLoadSolution": (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int),
        "miopenSaveSolution": (ctypes.c_size_t, ctypes.c_char_p),
    }
    assert len(failures(prototype_conditions(header, wrong))) == 4
    assert len(failures(constant_conditions(header, {"miopenBFLOAT16": 4}))) == 1
    assert len(failures(struct_conditions(Swapped, STRUCTS[library.TensorArgument]))) == 2
