import sys

from pulmo_ray.cli.main import command

sys.exit(command())
