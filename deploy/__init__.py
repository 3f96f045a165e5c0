"""The Serve application and the command line."""
