"""`python -m kvgrove`."""

from kvgrove.cli.main import main

raise SystemExit(main())
