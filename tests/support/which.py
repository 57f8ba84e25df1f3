"""`python -m tests.support.which helm` prints a program's path, fetching it if need be."""

import sys

from muster.sandbox.binaries import BinariesUnavailableError, find_binary

if __name__ == "__main__":
    try:
        print(find_binary(sys.argv[1]))
    except BinariesUnavailableError as error:
        sys.exit(str(error))
