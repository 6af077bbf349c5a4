"""The capacity of the resources that requests do not share, and who has been promised it."""

from collections.abc import Mapping

from kvgrove import checks
from kvgrove.errors import RequestTooLargeError, ResourceError
from kvgrove.request.request import Request
from kvgrove.resources.base import BaseResourceManager


class Ledger:
    """A running request is charged all that it needs to finish, in every manager's unit."""

    def __init__(self, managers: Mapping[str, BaseResourceManager]) -> None:
        self._managers = managers
        self._capacity = {
            name: checks.integer(f"the capacity of {name!r}", manager.get_max_resource_count())
            for name, manager in managers.items()
        }
        self._spare = dict(self._capacity)

    def quote(self, request: Request) -> dict[str, int]:
        """Return a request's needs. Raise if it could not run even alone."""
        needs = {}
        for name, manager in self._managers.items():
            try:
                need = checks.integer("a need", manager.get_needed_resource_to_completion(request))
            except Exception as error:
                raise ResourceError(f"the resource manager {name!r} failed: {error!r}") from error
            if need > self._capacity[name]:
                raise RequestTooLargeError(
                    f"the request needs {need} units of {name!r}, which has {self._capacity[name]}"
                )
            needs[name] = need
        return needs

    def covers(self, needs: dict[str, int]) -> bool:
        return all(need <= self._spare[name] for name, need in needs.items())

    def charge(self, needs: dict[str, int]) -> None:
        for name, need in needs.items():
            self._spare[name] -= need

    def refund(self, needs: dict[str, int]) -> None:
        for name, need in needs.items():
            self._spare[name] += need
