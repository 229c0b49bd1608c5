import sys

from converter.cli import script

sys.exit(script())
