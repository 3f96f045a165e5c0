"""`python -m outrider.deploy.cli` is the `outrider` command."""

from . import main

main()
