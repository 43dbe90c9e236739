"""The public surface, as one line for each fact that a user's code may depend on."""

import dataclasses
import importlib
import inspect
import os
import subprocess
import sys
import typing
from unittest import mock

import typer.main
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from prometheus_client.parser import text_string_to_metric_families

from convserve.cli.main import app
from convserve.client import connect
from convserve.core import messages
from convserve.protos.v1 import convserve_pb2

MODULES = ("client", "client.dask", "client.scipy.ndimage", "client.scipy.signal", "client.signal", "client.torch")
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__array__")
# Users get the other classes from calls.
_CONSTRUCTED = ("Graph",)
_REQUIRES = " requires "


def broken(released, current):
    """Facts that are gone, and new requirements of what was there. A requirement may be dropped."""
    gone = {f"gone: {fact}" for fact in released - current if _REQUIRES not in fact}
    required = {fact for fact in current - released if _REQUIRES in fact and fact.split(_REQUIRES)[0] in released}
    return sorted(gone | {f"new: {fact}" for fact in required})


def sdk():
    for module_name in MODULES:
        module = importlib.import_module(f"convserve.{module_name}")
        for name in module.__all__:
            yield from member(f"sdk {module_name}.{name}", getattr(module, name))
    with mock.patch.object(os, "environ", mock.Mock(wraps=os.environ)) as environment:
        connect().close()
    names = (call.args[0] for call in environment.get.call_args_list)
    yield from (f"sdk connect reads {name}" for name in names if name.startswith("CONVSERVE_"))


def member(subject, value):
    yield subject
    if inspect.isclass(value):
        yield from _class(subject, value)
    elif callable(value):
        yield from _arguments(subject, value)


def _class(subject, kind):
    if issubclass(kind, Exception):
        yield from (f"{subject} is a {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception))
        yield from (f"{subject}.{name} = {getattr(kind, name)}" for name in ("reason", "code", "request_id"))
        return
    if kind.__name__ in _CONSTRUCTED:
        yield from _arguments(subject, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{subject}.{field.name}" for field in dataclasses.fields(kind))
    for name, value in inspect.getmembers(kind):
        if not name.startswith("_") or (name in _PROTOCOLS and inspect.isfunction(value)):
            yield from member(f"{subject}.{name}", value)


def _arguments(subject, function):
    awaited = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{subject} is {'async' if awaited else 'blocking'}"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            yield f"{subject} takes any arguments from position {position}"
        elif each.kind is each.VAR_KEYWORD:
            is_typed = typing.get_origin(each.annotation) is typing.Unpack
            names = typing.get_args(each.annotation)[0].__optional_keys__ if is_typed else ["*"]
            yield from (f"{subject} takes keyword {name}" for name in names)
        else:
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{subject} takes {each.name} at position {position}"
            if each.kind is not each.POSITIONAL_ONLY:
                yield f"{subject} takes keyword {each.name}"
            is_required = each.default is each.empty
            yield f"{subject}{_REQUIRES}{each.name}" if is_required else f"{subject} has {each.name}={each.default!r}"


def commands(subject="command convserve", command=None):
    command = command or typer.main.get_command(app)
    yield subject
    for position, each in enumerate(each for each in command.params if each.param_type_name == "argument"):
        yield f"{subject} takes argument {position}"
        if each.nargs < 0:
            yield f"{subject} repeats argument {position}"
        if each.required:
            yield f"{subject}{_REQUIRES}argument {position}"
    for each in (each for each in command.params if each.param_type_name == "option"):
        for flag in (*each.opts, *each.secondary_opts):
            yield f"{subject} takes {flag}{'' if each.is_flag else ' VALUE'}"
            if each.multiple:
                yield f"{subject} repeats {flag}"
        if each.envvar:
            yield f"{subject} reads {each.envvar}"
        if each.required:
            yield f"{subject}{_REQUIRES}--{each.name}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{subject} {name}", inner)


def protocol():
    yield from (f"proto metadata {key}" for key in (messages.REASON_KEY, messages.REQUEST_ID_KEY))
    for file in (convserve_pb2.DESCRIPTOR, _inference_file()):
        for service in file.services_by_name.values():
            for method in service.methods:
                request = "stream " * method.client_streaming + method.input_type.full_name
                reply = "stream " * method.server_streaming + method.output_type.full_name
                yield f"proto rpc {method.full_name}({request}) returns {reply}"
        yield from _types(file.message_types_by_name.values(), file.enum_types_by_name.values())


def _inference_file():
    """From a process of its own, since other tests import tritonclient, whose stubs have the same names."""
    script = "import os, convserve.protos.v1.inference_pb2 as m; os.write(1, m.DESCRIPTOR.serialized_pb)"
    return DescriptorPool().AddSerializedFile(subprocess.check_output([sys.executable, "-P", "-c", script]))


def _types(message_types, enum_types):
    for enum in enum_types:
        yield from (f"proto enum {enum.full_name}.{value.name} = {value.number}" for value in enum.values)
    for message in message_types:
        yield f"proto message {message.full_name}"
        for field in message.fields:
            named = field.message_type or field.enum_type
            kind = named.full_name if named else FieldDescriptorProto.Type.Name(field.type)[len("TYPE_") :].lower()
            label = "repeated " if field.is_repeated else "optional " * field.has_presence
            oneof = f" in {field.containing_oneof.name}" if field.containing_oneof else ""
            yield f"proto field {field.full_name} = {field.number}: {label}{kind}{oneof}"
        yield from _types(message.nested_types, message.enum_types)


def metrics(page):
    for family in text_string_to_metric_families(page):
        yield f"metric {family.name} is a {family.type}"
        yield from (f"metric {family.name} has label {label}" for each in family.samples for label in each.labels)
