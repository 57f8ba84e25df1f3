"""Runs the service's workers with no API server."""

from contextlib import asynccontextmanager

import anyio


@asynccontextmanager
async def running(*functions):
    async with anyio.create_task_group() as tasks:
        for function in functions:
            tasks.start_soon(function)
        with anyio.fail_after(60):
            yield
        tasks.cancel_scope.cancel()


class FakeClient:
    """Notes each request, and lets `answer` hold it up or fail it."""

    def __init__(self, answer=None):
        self.requests = []
        self._answer = answer

    def may_write(self):
        return True

    async def request(self, method, path, body=None, **options):
        self.requests.append((path, body))
        if self._answer:
            await self._answer(body)
        return b'{"metadata": {"name": "any"}}'
