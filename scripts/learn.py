"""`make learn M=NAME`: train a method over seeds, and fail if a required figure is missed."""

import sys

from robowb.cli import exit_code
from robowb.cli.studies import learn

if __name__ == "__main__":
    sys.exit(exit_code(lambda: learn(sys.argv[1])))
