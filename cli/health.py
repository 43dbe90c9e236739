"""convserve health"""

from typing import Annotated

import typer

from convserve.cli.common import Address, CommandError, Timeout
from convserve.client.common.config import DEFAULT_ADDRESS, parse_config
from convserve.client.transport.connection import Connection
from convserve.core.errors import ConvError


def health(
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = 5,
    plaintext: Annotated[bool, typer.Option("--plaintext", help="Use no TLS, as on a --health-listen port.")] = False,
) -> None:
    """Succeed only if every server is serving now."""
    settings = parse_config(address, {"timeout": timeout, "tls": False if plaintext else None})
    failures = []
    for each in settings.addresses:
        connection = Connection(each, settings)
        try:
            if connection.channel.is_serving(settings.timeout):
                print(f"{each} is serving")
            else:
                failures.append(f"{each} is not serving: it is starting, stopping or replacing its worker")
        except ConvError as error:
            failures.append(str(error))
        finally:
            connection.close()
    if failures:
        raise CommandError("\n".join(failures))
