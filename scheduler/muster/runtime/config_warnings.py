"""Logs each warning about the config once, as soon as it applies."""

from collections.abc import Sized

import anyio
import structlog

from muster.framework.policies import policy_warnings

log = structlog.get_logger()

_POLL_SECONDS = 1


async def log_config_warnings(missing: tuple[str, ...], queues: Sized) -> None:
    """`queues` is the informer's live table, since the first Queue may come at any time."""
    unreported = set(policy_warnings(missing, has_queues=True))
    while unreported:
        for warning in unreported.intersection(policy_warnings(missing, has_queues=bool(queues))):
            log.warning("the config lacks a policy", advice=warning)
            unreported.remove(warning)
        await anyio.sleep(_POLL_SECONDS)
