"""Another name for `muster.model.wire`, which lives where plugins may import it."""

from muster.model.wire import *  # noqa: F403
