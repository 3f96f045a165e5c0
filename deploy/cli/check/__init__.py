"""`outrider check`: a dry run of `outrider serve`."""
