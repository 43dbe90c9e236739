"""Faults that test code plants in a real server's workers."""

import json
import os
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


class Saboteur:
    def __init__(self, folder):
        self._orders = folder / "sabotage"
        path = filter(None, (str(Path(__file__).parent / "saboteur"), os.environ.get("PYTHONPATH")))
        self.environment = {"SABOTAGE": str(self._orders), "PYTHONPATH": os.pathsep.join(path)}

    def order(self, **orders):
        """A `fault` for the runs of problems with this `batch`, maybe `once` or of one `algorithm_id`; or `memory`."""
        self._orders.with_suffix(".new").write_text(json.dumps(orders))
        self._orders.with_suffix(".new").replace(self._orders)

    def victims(self):
        """The algorithm of each run that met the fault."""
        log = self._orders.with_suffix(".log")
        return log.read_text().split() if log.exists() else []


def health_of(address, service=""):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=20)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)
