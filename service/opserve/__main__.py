import sys

from opserve.cli.main import main

sys.exit(main())
