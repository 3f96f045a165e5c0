"""`outrider bench`: speculation on against off, through a real server."""
