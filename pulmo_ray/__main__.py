import sys

from pulmo_ray.cli.main import main

sys.exit(main())
