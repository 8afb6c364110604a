import sys

from keyrail.cli import main

sys.exit(main())
