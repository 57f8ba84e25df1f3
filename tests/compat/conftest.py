from tests.cluster.conftest import (  # noqa: F401
    binaries,
    pristine_cluster,
    pristine_plane,
    pytest_runtest_makereport,
)
