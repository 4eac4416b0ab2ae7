"""Tell the ranks of one run what to record, through their environment."""

from __future__ import annotations

from collections.abc import Mapping

from abreast.launch.processes import Process, Request, Starter


def with_variables(start: Starter, variables: Mapping[str, str]) -> Starter:
    def start_with_them(request: Request) -> Process:
        return start(request._replace(environment={**request.environment, **variables}))

    return start_with_them
