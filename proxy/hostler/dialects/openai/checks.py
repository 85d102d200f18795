"""Checks the fields of a body that Hostler knows. The backends' fields.py has their types and ranges."""

from msgspec import Raw

from hostler_backends.protocol.chunks import Members
from hostler_backends.protocol.fields import Checks, InvalidField, read_field
from hostler_backends.protocol.request import Json

from ...errors import bad_request

_NULL = Raw(b"null")


def check_fields(members: Members, checks: Checks) -> Json:
    """Returns the values of the known fields. One that is null counts as left out, and is removed from `members`."""
    values = {}
    for name in members.keys() & checks.keys():
        if members[name] == _NULL:
            del members[name]
            continue
        try:
            values[name] = read_field(checks, name, members[name])
        except InvalidField as error:
            raise bad_request(str(error), name) from None
    return values
