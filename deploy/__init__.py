"""The Serve applications and their YAML files."""
